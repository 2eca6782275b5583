// Lets export evaluate sizes with the runtime's own code, at one point or at many.

#include "python/exprs.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <limits>
#include <variant>

#include "base/error.hpp"
#include "python/bindings.hpp"

namespace nb = nanobind;

namespace ingot::python {
namespace {

/// An integer symbol's value at each point.
using Column = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::device::cpu>;
using Given = std::variant<std::monostate, std::int64_t, double, Column>;

/// Each kind absorbs the earlier ones.
enum class Depends : std::uint8_t { on_numbers, on_a_column, on_a_missing_value };

Given read_given(nb::handle value) {
  if (value.is_none()) {
    return {};
  }
  if (PyFloat_Check(value.ptr())) {
    return nb::cast<double>(value);
  }
  if (Column column; !PyLong_Check(value.ptr()) && nb::try_cast(value, column, false)) {
    return column;
  }
  if (std::int64_t number = 0; PyIndex_Check(value.ptr()) != 0 && nb::try_cast(value, number)) {
    return number;
  }
  fail(Fault::argument, "a size or scalar is a float, an int of 64 bits or a vector of int64, not ",
       nb::repr(value).c_str());
}

std::vector<Depends> dependence(const Exprs& exprs, std::span<const Given> given) {
  std::vector<Depends> found(exprs.size());
  for (ExprId id = 0; id < exprs.size(); ++id) {
    const Expr& node = exprs[id];
    if (node.op == ExprOp::symbol) {
      const Given& value = given[static_cast<std::size_t>(node.literal)];
      if (std::holds_alternative<Column>(value)) {
        found[id] = Depends::on_a_column;
      } else if (std::holds_alternative<std::monostate>(value)) {
        found[id] = Depends::on_a_missing_value;
      }
    }
    for (const ExprId operand : std::span(node.operands).first(arity_of(node.op))) {
      found[id] = std::max(found[id], found[operand]);
    }
  }
  return found;
}

std::int64_t integer_or_zero(const Values& values, ExprId id) { return values.valid(id) ? values.integer(id) : 0; }

double real_or_nan(const Values& values, ExprId id) {
  return values.valid(id) ? values.real(id) : std::numeric_limits<double>::quiet_NaN();
}

/// A new NumPy array, whose elements `data` then points to.
template <class Element> nb::object new_array(std::size_t count, const char* dtype, Element*& data) {
  nb::object array = nb::module_::import_("numpy").attr("empty")(count, dtype);
  data = nb::cast<nb::ndarray<Element, nb::c_contig>>(array, false).data();
  return array;
}

/// Where one expression's results go. It has either `integers` or `reals`.
struct Results {
  ExprId id = 0;
  std::int64_t* integers = nullptr;
  double* reals = nullptr;
  bool* valid = nullptr;
};

using Columns = std::vector<std::pair<std::size_t, const Column*>>;

void fill(std::span<const Results> outputs, const Columns& columns, std::size_t count, Values& values) {
  for (std::size_t point = 0; point < count; ++point) {
    for (const auto& [symbol, column] : columns) {
      values.set_symbol(symbol, (*column)(point));
    }
    values.update();
    for (const Results& output : outputs) {
      output.valid[point] = values.valid(output.id);
      if (output.reals != nullptr) {
        output.reals[point] = real_or_nan(values, output.id);
      } else {
        output.integers[point] = integer_or_zero(values, output.id);
      }
    }
  }
}

nb::list evaluate(const nb::list& nodes, const nb::list& numbers, const nb::iterable& wanted) {
  std::vector<Given> given;
  std::vector<Symbol> symbols;
  for (const nb::handle number : numbers) {
    symbols.push_back({.is_float = std::holds_alternative<double>(given.emplace_back(read_given(number)))});
  }
  const Exprs exprs = read_exprs(nodes, symbols);
  Values values(exprs, symbols.size());
  Columns columns;
  for (std::size_t symbol = 0; symbol < given.size(); ++symbol) {
    if (const auto* integer = std::get_if<std::int64_t>(&given[symbol])) {
      values.set_symbol(symbol, *integer);
    } else if (const auto* real = std::get_if<double>(&given[symbol])) {
      values.set_float_symbol(symbol, *real);
    } else if (const auto* column = std::get_if<Column>(&given[symbol])) {
      columns.emplace_back(symbol, column);
    }
  }
  values.update();
  const std::size_t count = columns.empty() ? 0 : columns[0].second->size();
  for (const auto& [symbol, column] : columns) {
    if (column->size() != count) {
      fail(Fault::argument, "expected ", count, " values of symbol ", symbol, ", got ", column->size());
    }
  }
  const std::vector<Depends> depends = dependence(exprs, given);
  nb::list results;
  std::vector<Results> outputs;
  for (const nb::handle index : wanted) {
    const ExprId id = read_expr_id(index, exprs);
    if (depends[id] == Depends::on_a_missing_value) {
      results.append(nb::make_tuple(nb::none(), true));
    } else if (depends[id] == Depends::on_numbers) {
      const nb::object number =
          values.is_float(id) ? nb::cast(real_or_nan(values, id)) : nb::cast(integer_or_zero(values, id));
      results.append(nb::make_tuple(number, values.valid(id)));
    } else {
      Results& output = outputs.emplace_back(Results{.id = id});
      const nb::object array =
          values.is_float(id) ? new_array(count, "float64", output.reals) : new_array(count, "int64", output.integers);
      results.append(nb::make_tuple(array, new_array(count, "bool", output.valid)));
    }
  }
  fill(outputs, columns, count, values);
  return results;
}

} // namespace

ExprId read_expr_id(nb::handle index, const Exprs& exprs) {
  const auto id = nb::cast<ExprId>(index);
  if (id >= exprs.size()) {
    fail(Fault::argument, "there is no expression ", id, " among ", exprs.size());
  }
  return id;
}

Exprs read_exprs(const nb::list& nodes, std::span<const Symbol> symbols) {
  Exprs exprs;
  std::vector<ExprId> operands;
  for (const nb::handle node : nodes) {
    const nb::object name = node[0];
    const nb::object first = node[1];
    const std::optional<ExprOp> op = expr_op_from_name(nb::cast<std::string_view>(name));
    if (!op) {
      fail(Fault::argument, "unknown expression ", nb::repr(name).c_str());
    }
    if (*op == ExprOp::integer) {
      exprs.add_integer(nb::cast<std::int64_t>(first));
    } else if (*op == ExprOp::real) {
      // A plan spells infinities and NaN as text.
      exprs.add_real(nb::cast<double>(nb::float_(first)));
    } else if (*op == ExprOp::symbol) {
      const auto symbol = nb::cast<std::uint32_t>(first);
      if (symbol >= symbols.size()) {
        fail(Fault::argument, "there is no symbol ", symbol, " among ", symbols.size());
      }
      exprs.add_symbol(symbol, symbols[symbol].is_float);
    } else {
      operands.clear();
      for (std::size_t at = 1; at < nb::len(node); ++at) {
        operands.push_back(nb::cast<ExprId>(node[at]));
      }
      exprs.add(*op, operands);
    }
  }
  return exprs;
}

void bind_exprs(nb::module_& module) { module.def("evaluate", &evaluate); }

} // namespace ingot::python

// ingot._compiler._ir: what Python needs to build a program, and to read what the compiler makes of it.
#include <nanobind/nanobind.h>
#include <nanobind/operators.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/error.hpp"
#include "compiler/codegen/kernel.hpp"
#include "compiler/ir/builder.hpp"
#include "compiler/ir/interpret.hpp"
#include "compiler/ir/prove.hpp"
#include "compiler/ir/simplify.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/python/kernel.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ingot::compiler {
namespace {

template <class Found> auto known(Found found, std::string_view name) {
  if (!found) {
    fail(Fault::argument, "the compiler has no ", name);
  }
  return *found;
}

DType dtype_of(std::string_view name) { return known(dtype_from_name(name), name); }

nb::list terms_of(const Index& x) {
  nb::list terms;
  for (const Index::Term& term : x.terms()) {
    nb::list factors;
    for (const AtomRef& atom : term.factors) {
      static constexpr std::array kKinds{"symbol", "variable", "quotient", "remainder", "minimum", "maximum"};
      factors.append(nb::make_tuple(kKinds[static_cast<std::size_t>(atom->kind)], atom->id, atom->left, atom->right));
    }
    terms.append(nb::make_tuple(term.coefficient, factors));
  }
  return terms;
}

void bind_index(nb::module_& module) {
  nb::class_<Index>(module, "Index")
      .def(nb::init_implicit<std::int64_t>())
      .def(nb::self + nb::self)
      .def(nb::self - nb::self) // NOLINT(misc-redundant-expression)
      .def(nb::self * nb::self)
      .def(-nb::self)
      .def(nb::self == nb::self) // NOLINT(misc-redundant-expression)
      .def(
          "__radd__", [](const Index& b, const Index& a) { return a + b; }, nb::is_operator())
      .def(
          "__rsub__", [](const Index& b, const Index& a) { return a - b; }, nb::is_operator())
      .def(
          "__rmul__", [](const Index& b, const Index& a) { return a * b; }, nb::is_operator())
      .def("__floordiv__", &floor_div, nb::is_operator())
      .def("__mod__", &floor_mod, nb::is_operator())
      .def("__hash__", [](const Index& x) { return x.constant().value_or(static_cast<std::int64_t>(x.hash() >> 4U)); })
      .def("__repr__", [](const Index& x) { return concat(x); })
      .def_prop_ro("constant", &Index::constant)
      .def_prop_ro("hint", &Index::hint)
      .def_prop_ro("terms", &terms_of)
      .def("substitute", [](const Index& x, const Point& values) { return x.substitute(values); });
  module.def(
      "symbol",
      [](int id, std::optional<std::int64_t> low, std::optional<std::int64_t> high, std::int64_t hint) {
        const Interval all;
        return Index::symbol(id, {low ? *low : all.low, high ? *high : all.high}, hint);
      },
      "id"_a, "low"_a.none(), "high"_a.none(), "hint"_a);
  module.def("variables", [](const Shape& shape) { return variables_of(shape); });
  module.def("unflatten",
             [](const Index& place, const Shape& shape) { return unflatten(place, shape, row_major(shape.size())); });
  module.attr("FEW_ROWS") = kFewRows;
  module.def("minimum", &minimum);
  module.def("maximum", &maximum);
  module.def("is_non_negative", &is_non_negative);
}

Value add(Builder& builder, std::string_view op, std::string_view dtype, const Shape& shape,
          const std::vector<Value>& operands, const Point& at, const Point& limits, const std::vector<int>& axes,
          std::string_view combine, std::uint64_t bits, int number, const std::string& text, bool exact) {
  const Function* function = op_named(op) ? nullptr : function_named(op);
  return builder.add({function != nullptr ? Op::call : known(op_named(op), op), dtype_of(dtype), shape, operands, at,
                      limits, axes, known(op_named(combine), combine), function, bits, number, text, exact});
}

void bind_builder(nb::module_& module) {
  nb::class_<Builder>(module, "Builder")
      .def(nb::init<>())
      .def("add", &add, "op"_a, "dtype"_a, "shape"_a, "operands"_a = nb::tuple(), "at"_a = nb::tuple(),
           "limits"_a = nb::tuple(), "axes"_a = nb::tuple(), "combine"_a = "copy", "bits"_a = 0, "number"_a = 0,
           "text"_a = "", "exact"_a = false)
      .def("integer", [](Builder& b, std::string_view dtype, const Shape& shape,
                         std::int64_t value) { return b.constant(shape, Scalar::of_integer(dtype_of(dtype), value)); })
      .def("real", [](Builder& b, std::string_view dtype, const Shape& shape,
                      double value) { return b.constant(shape, Scalar::of_real(dtype_of(dtype), value)); })
      .def("locate",
           [](Builder& b, const std::string& op, const std::string& line) {
             b.source = static_cast<int>(b.program.sources.size());
             b.program.sources.push_back({op, line});
           })
      .def("finish",
           [](const Builder& b, const std::vector<Value>& outputs, const std::vector<std::pair<int, Value>>& writes) {
             Program program = b.program;
             program.outputs = outputs;
             program.writes = writes;
             return program;
           });
}

nb::list copies_of(const std::vector<Copy>& copies) {
  nb::list found;
  for (const Copy& copy : copies) {
    found.append(nb::make_tuple(copy.from, copy.to));
  }
  return found;
}

/// For each group: the copies ahead of it; and a step's number and buffers, or a kernel.
nb::list schedule_of(const Program& program) {
  nb::list found;
  for (const Group& group : program.groups) {
    const Value first = group.members.front().value;
    std::vector<int> buffers;
    for (std::size_t index = 0; group.kind == Group::Kind::step && index < program[first].operands.size(); ++index) {
      buffers.push_back(program.buffer_of[program.after_step(first, static_cast<int>(index))]);
    }
    found.append(
        nb::make_tuple(copies_of(group.copies), group.kind == Group::Kind::step
                                                    ? nb::object(nb::make_tuple(program[first].number, buffers))
                                                    : nb::cast(generate(program, group))));
  }
  return found;
}

nb::bytes to_python(const Bytes& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

Bytes from_python(nb::handle object) {
  const auto bytes = nb::cast<nb::bytes>(object);
  const auto* data = static_cast<const std::byte*>(bytes.data());
  return {data, data + bytes.size()};
}

nb::list run_interpreter(const Program& program, const nb::object& outside) {
  const auto step = [&](int number, std::vector<Bytes>& operands) {
    nb::list given;
    for (const Bytes& operand : operands) {
      given.append(to_python(operand));
    }
    operands.clear();
    for (const nb::handle operand : outside.attr("step")(number, given)) {
      operands.push_back(from_python(operand));
    }
  };
  const Surroundings surroundings{[&](int id) { return nb::cast<std::int64_t>(outside.attr("symbol")(id)); },
                                  [&](int number) { return nb::cast<double>(outside.attr("real")(number)); },
                                  [&](int number) { return from_python(outside.attr("input")(number)); }, step};
  nb::list results;
  for (const Bytes& result : interpret(program, surroundings)) {
    results.append(to_python(result));
  }
  return results;
}

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def("__str__", &print)
      .def("copy", [](const Program& program) { return program; })
      .def("interpret", &run_interpreter)
      .def(
          "run_passes",
          [](Program& program, std::optional<int> first_input, const nb::callable& observer, int few_rows,
             bool for_cpu) {
            FewRows few{.assumed = few_rows};
            Prepared prepared{.first_input = first_input.value_or(0), .for_cpu = for_cpu};
            run_passes(program, first_input ? &prepared : nullptr, few,
                       [&](std::string_view pass, const Program&) { observer(pass); });
            return nb::make_tuple(prepared.program, prepared.keys,
                                  std::vector<std::pair<Index, int>>(few.counts.begin(), few.counts.end()));
          },
          "first_input"_a.none(), "observer"_a, "few_rows"_a = 0, "for_cpu"_a = false)
      .def("schedule", &schedule_of)
      .def_prop_ro("last_copies", [](const Program& program) { return copies_of(program.last_copies); })
      .def_prop_ro("outputs",
                   [](const Program& program) {
                     nb::list forms;
                     for (const Value value : program.outputs) {
                       forms.append(nb::make_tuple(name_of(program[value].dtype), program[value].shape));
                     }
                     return forms;
                   })
      .def_prop_ro("buffers", [](const Program& program) {
        static constexpr std::array kKinds{"input", "output", "temp"};
        nb::list found;
        for (const Buffer& buffer : program.buffers) {
          found.append(nb::make_tuple(kKinds[static_cast<std::size_t>(buffer.kind)], buffer.number, buffer.bytes));
        }
        return found;
      });
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const char* name = error.fault() == Fault::input ? "InputError" : "ExportError";
    PyErr_SetString(nb::module_::import_("ingot.errors").attr(name).ptr(), error.what());
  }
}

} // namespace
} // namespace ingot::compiler

NB_MODULE(_ir, module) {
  using namespace ingot::compiler;
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);
  bind_index(module);
  bind_builder(module);
  bind_program(module);
  bind_kernel(module);
}

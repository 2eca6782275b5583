#include "compiler/ir/interpret.hpp"

#include <algorithm>
#include <map>

#include "base/error.hpp"
#include "compiler/ir/tensor.hpp"

namespace ingot::compiler {
namespace {

class Interpreter {
public:
  Interpreter(const Program& program, const Surroundings& surroundings) : program_(program), outside_(surroundings) {}

  std::vector<Bytes> run() {
    for (const Node& node : program_.nodes) {
      Tensor tensor{node.dtype, evaluate(node.shape, {}), {}};
      tensor.bytes.resize(tensor.count() * size_of(node.dtype));
      try {
        compute(node, tensor);
      } catch (const Error& error) {
        fail(error.fault(), error.fault() == Fault::internal ? concat("%", values_.size(), ": ") : "", error.what());
      }
      values_.push_back(std::move(tensor));
    }
    std::vector<Bytes> results;
    for (const Value value : program_.results()) {
      results.push_back(values_[value].bytes);
    }
    return results;
  }

private:
  [[nodiscard]] Numbers evaluate(const std::vector<Index>& indices, const Numbers& variables) {
    Numbers numbers;
    for (const Index& index : indices) {
      numbers.push_back(index.evaluate([&](const Atom& atom) {
        if (atom.kind == Atom::Kind::symbol && !symbols_.contains(atom.id)) {
          symbols_[atom.id] = outside_.symbol(atom.id);
        }
        return atom.kind == Atom::Kind::symbol ? symbols_[atom.id] : variables[atom.id];
      }));
    }
    return numbers;
  }

  /// The point that a gather reads or a scatter writes, unless an index is outside its extent.
  std::optional<Numbers> target(const Node& node, const Numbers& point) {
    Numbers variables = point;
    const Numbers extents = evaluate(node.limits, {});
    for (std::size_t k = 0; k < extents.size(); ++k) {
      variables.push_back(values_[index_operands(node)[k]][point].integer());
      if (variables.back() < 0 || variables.back() >= extents[k]) {
        return std::nullopt;
      }
    }
    return evaluate(node.at, variables);
  }

  Scalar element(const Node& node, const Numbers& point) {
    const auto operand = [&](int index) -> const Tensor& { return values_[node.operands[index]]; };
    switch (node.op) {
    case Op::empty:
    case Op::constant:
      return {node.dtype, node.bits};
    case Op::real:
      return Scalar::of_real(node.dtype, outside_.real(node.number));
    case Op::index:
      return Scalar::of_integer(node.dtype, evaluate(node.at, point).front());
    case Op::copy:
      return operand(0)[point];
    case Op::view:
    case Op::pad: {
      const bool inside = std::ranges::all_of(evaluate(node.limits, point), [](std::int64_t x) { return x >= 0; });
      return inside ? operand(0)[evaluate(node.at, point)] : operand(1)[point];
    }
    case Op::gather: {
      const auto from = target(node, point);
      return from ? operand(0)[*from] : Scalar{node.dtype, 0};
    }
    default: {
      std::vector<Scalar> operands;
      operands.reserve(node.operands.size());
      for (const Value value : node.operands) {
        operands.push_back(values_[value][point]);
      }
      return apply(node.op, node.function, node.dtype, operands);
    }
    }
  }

  /// Floats are combined in 64 bits, since no order is prescribed.
  void combine(const Node& node, Tensor& out) {
    const Tensor& in = values_[node.operands[0]];
    const DType wide = is_floating(node.dtype) ? DType::float64 : node.dtype;
    const auto convert = [](DType to, const Scalar& x) { return apply(Op::cast, nullptr, to, {&x, 1}); };
    out.each([&](const Numbers& point) { out.set(point, identity_of(node.combine, node.dtype)); });
    std::map<Numbers, Scalar> totals;
    in.each([&](const Numbers& point) {
      Numbers row = point;
      for (auto axis = node.axes.rbegin(); axis != node.axes.rend(); ++axis) {
        row.erase(row.begin() + *axis);
      }
      Scalar& total = totals.try_emplace(row, identity_of(node.combine, wide)).first->second;
      total = apply(node.combine, nullptr, wide, std::array{total, convert(wide, in[point])});
      out.set(node.op == Op::scan ? point : row, convert(node.dtype, total));
    });
  }

  void scatter(const Node& node, Tensor& out) {
    const Tensor& update = values_[node.operands[1]];
    out.bytes = values_[node.operands[0]].bytes;
    update.each([&](const Numbers& point) {
      if (const auto to = target(node, point)) {
        const std::array both{out[*to], update[point]};
        out.set(*to, node.combine != Op::copy ? apply(node.combine, nullptr, node.dtype, both) : both[1]);
      }
    });
  }

  void check(const Node& node) {
    const Tensor& in = values_[node.operands[0]];
    const Numbers limits = evaluate(node.limits, {});
    in.each([&](const Numbers& point) {
      if (const std::int64_t value = in[point].integer(); value < limits[0] || value >= limits[1]) {
        fail(Fault::input, node.text, ": ", value, " is outside [", limits[0], ", ", limits[1], ")");
      }
    });
  }

  void compute(const Node& node, Tensor& out) {
    if (node.op == Op::input) {
      out.bytes = outside_.input(node.number);
    } else if (node.op == Op::step) {
      std::vector<Bytes>& operands = written_[static_cast<Value>(values_.size())];
      std::ranges::transform(node.operands, std::back_inserter(operands), [&](Value v) { return values_[v].bytes; });
      outside_.step(node.number, operands);
    } else if (node.op == Op::result) {
      out.bytes = written_[node.operands[0]][node.number];
    } else if (node.op == Op::check) {
      check(node);
    } else if (node.op == Op::scatter) {
      scatter(node, out);
    } else if (node.op == Op::reduce || node.op == Op::scan) {
      combine(node, out);
    } else if (is_heavy(node.op) || node.op == Op::scores) {
      std::vector<const Tensor*> operands;
      std::ranges::transform(node.operands, std::back_inserter(operands), [&](Value v) { return &values_[v]; });
      interpret_heavy(node, evaluate(node.at, {}), operands, out);
    } else {
      out.each([&](const Numbers& point) { out.set(point, element(node, point)); });
    }
    if (std::ssize(out.bytes) != out.count() * size_of(node.dtype)) {
      fail(Fault::internal, "expected ", out.count() * size_of(node.dtype), " bytes, got ", out.bytes.size());
    }
  }

  const Program& program_;
  const Surroundings& outside_;
  std::map<int, std::int64_t> symbols_;
  std::vector<Tensor> values_;
  std::map<Value, std::vector<Bytes>> written_;
};

} // namespace

std::vector<Bytes> interpret(const Program& program, const Surroundings& surroundings) {
  return Interpreter(program, surroundings).run();
}

} // namespace ingot::compiler

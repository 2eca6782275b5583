#include "compiler/ir/builder.hpp"

#include <algorithm>
#include <map>

#include "compiler/ir/layout.hpp"

namespace ingot::compiler {
namespace {

std::uint64_t hash_of(const Node& node) {
  std::uint64_t hash = mix(mix(static_cast<std::uint64_t>(node.op), node.bits), node.number);
  for (const Value operand : node.operands) {
    hash = mix(hash, operand);
  }
  for (const auto* indices : {&node.shape, &node.at}) {
    for (const Index& index : *indices) {
      hash = mix(hash, index.hash());
    }
  }
  return hash;
}

} // namespace

Value Builder::add(Node node) {
  node.source = source;
  const std::optional<Value> simpler = fold(*this, node);
  return simpler ? *simpler : keep(std::move(node));
}

Value Builder::keep(Node node) {
  const std::uint64_t hash = hash_of(node);
  // A copy is there to have memory of its own.
  if (node.op != Op::step && node.op != Op::copy) {
    for (auto [at, end] = known_.equal_range(hash); at != end; ++at) {
      if (program[at->second].same_value(node)) {
        return at->second;
      }
    }
    known_.emplace(hash, program.size());
  }
  if (node.op != Op::copy) {
    node.order = natural_order(program, node);
  }
  program.nodes.push_back(std::move(node));
  return program.size() - 1;
}

Value Builder::constant(const Shape& shape, Scalar value) {
  return add({.op = Op::constant, .dtype = value.dtype, .shape = shape, .bits = value.bits});
}

Value Builder::index(const Shape& shape, const Index& value) {
  return add({.op = Op::index, .dtype = DType::int64, .shape = shape, .at = {value}});
}

Value Builder::view(Value operand, const Shape& shape, const Point& at) {
  return add({.op = Op::view, .dtype = program[operand].dtype, .shape = shape, .operands = {operand}, .at = at});
}

Value Builder::reshape(Value operand, const Shape& shape) {
  const Shape& from = program[operand].shape;
  const Index place = flatten(variables_of(shape), shape, row_major(shape.size()));
  return view(operand, shape, unflatten(place, from, row_major(from.size())));
}

Value Builder::pad(Value operand, Value otherwise, const Point& at, const std::vector<Index>& conditions) {
  return add({.op = Op::pad,
              .dtype = program[operand].dtype,
              .shape = program[otherwise].shape,
              .operands = {operand, otherwise},
              .at = at,
              .limits = conditions});
}

Value Builder::elementwise(Op op, const std::vector<Value>& operands, const Function* function) {
  const Node& last = program[operands.back()];
  const DType dtype = is_comparison(op) ? DType::boolean : last.dtype;
  return add({.op = op, .dtype = dtype, .shape = last.shape, .operands = operands, .function = function});
}

Value Builder::combine(Op op, Op combiner, Value operand, std::vector<int> axes) {
  std::ranges::sort(axes);
  Shape shape = program[operand].shape;
  for (auto axis = axes.rbegin(); op == Op::reduce && axis != axes.rend(); ++axis) {
    shape.erase(shape.begin() + *axis);
  }
  const DType dtype = program[operand].dtype;
  return add({.op = op, .dtype = dtype, .shape = shape, .operands = {operand}, .axes = axes, .combine = combiner});
}

Builder rebuild(const Program& program, const Rewrite& rewrite) {
  std::vector<bool> needed(program.nodes.size());
  for (const Value value : program.results()) {
    needed[value] = true;
  }
  const std::map<int, Value> writes(program.writes.begin(), program.writes.end());
  for (Value value = program.size() - 1; value >= 0; --value) {
    const Node& node = program[value];
    needed[value] = needed[value] || node.op == Op::check || (node.op == Op::step && node.bits != 0) ||
                    (node.op == Op::input && writes.contains(node.number));
    for (const Value operand : needed[value] ? node.operands : std::vector<Value>()) {
      needed[operand] = true;
    }
  }
  Builder builder;
  builder.program.sources = program.sources;
  std::vector<Value> moved(program.nodes.size());
  for (Value value = 0; value < program.size(); ++value) {
    if (needed[value] || (program[value].op == Op::result && needed[program[value].operands.front()])) {
      Node node = program[value];
      std::ranges::transform(node.operands, node.operands.begin(), [&](Value operand) { return moved[operand]; });
      builder.source = node.source;
      moved[value] = rewrite(builder, std::move(node), value);
    }
  }
  for (const Value value : program.outputs) {
    builder.program.outputs.push_back(moved[value]);
  }
  for (const auto& [input, value] : program.writes) {
    builder.program.writes.emplace_back(input, moved[value]);
  }
  return builder;
}

Program pruned(const Program& program) {
  return rebuild(program, [](Builder& builder, Node node, Value) { return builder.add(std::move(node)); }).program;
}

} // namespace ingot::compiler

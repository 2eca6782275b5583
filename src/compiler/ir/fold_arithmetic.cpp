#include "compiler/ir/fold_arithmetic.hpp"

#include <algorithm>

#include "compiler/ir/prove.hpp"
#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

// Far enough from 2^63 that one more sum or product of coefficients cannot overflow.
constexpr long double kSmall = 0x1p31L;
constexpr int kDeepest = 8;

Scalar scalar_of(const Node& constant) { return {constant.dtype, constant.bits}; }

bool is_small(const Index& x) { return -kSmall < x.interval().low && x.interval().high < kSmall; }

/// A bound on the elements of an integer tensor.
std::optional<Index> bound_of(const Program& program, Value value, bool upper, int depth = 0) {
  const Node& node = program[value];
  const auto operand = [&](int index) {
    return depth < kDeepest ? bound_of(program, node.operands[index], upper, depth + 1) : std::nullopt;
  };
  if (const auto index = as_index(node)) {
    return upper ? upper_bound(*index) : lower_bound(*index);
  }
  if (node.op == Op::view) {
    return operand(0);
  }
  if (node.dtype != DType::int64 || (node.op != Op::min && node.op != Op::max && node.op != Op::select)) {
    return std::nullopt;
  }
  const auto a = operand(static_cast<int>(node.operands.size()) - 2);
  const auto b = operand(static_cast<int>(node.operands.size()) - 1);
  if (a && b) {
    return (node.op == Op::select ? upper : node.op == Op::max) ? maximum(*a, *b) : minimum(*a, *b);
  }
  return node.op == (upper ? Op::min : Op::max) ? (a ? a : b) : std::nullopt;
}

std::optional<Value> fold_index_arithmetic(Builder& builder, const Node& node) {
  const auto a = as_index(builder[node.operands.front()]);
  const auto b = as_index(builder[node.operands.back()]);
  if (!a || !b) {
    return std::nullopt;
  }
  const bool floors = !b->varies() && is_non_negative(*a) && is_non_negative(*b - 1);
  std::optional<Index> found;
  if (node.op == Op::add || node.op == Op::sub || node.op == Op::neg) {
    found = node.op == Op::add ? *a + *b : node.op == Op::sub ? *a - *b : -*a;
  } else if (node.op == Op::mul && !(a->varies() && b->varies()) && is_small(*a) && is_small(*b)) {
    found = *a * *b;
  } else if (node.op == Op::min || node.op == Op::max) {
    found = node.op == Op::min ? minimum(*a, *b) : maximum(*a, *b);
  } else if ((node.op == Op::div || node.op == Op::rem) && floors) {
    found = node.op == Op::div ? floor_div(*a, *b) : floor_mod(*a, *b);
  } else if (node.op == Op::lt || node.op == Op::le) {
    const Index margin = *b - *a - (node.op == Op::lt ? 1 : 0);
    if (const bool always = is_non_negative(margin); always || is_non_negative(-1 - margin)) {
      return builder.constant(node.shape, Scalar::of_integer(DType::boolean, always ? 1 : 0));
    }
  }
  return found ? std::optional(builder.index(node.shape, *found)) : std::nullopt;
}

bool holds_all_of(DType wide, DType narrow) {
  return size_of(wide) > size_of(narrow) && is_floating(wide) == is_floating(narrow);
}

} // namespace

std::optional<Index> as_index(const Node& node) {
  if (node.dtype != DType::int64 || (node.op != Op::constant && node.op != Op::index)) {
    return std::nullopt;
  }
  const Index x = node.op == Op::index ? node.at[0] : Index(scalar_of(node).integer());
  const auto modest = [](const Index::Term& term) { return -kSmall < term.coefficient && term.coefficient < kSmall; };
  // No tensor that a kernel can get through has a coordinate near 2^60.
  const auto counts = [](const Index::Term& term) {
    const bool lone = term.factors.size() == 1 && term.factors[0]->kind == Atom::Kind::variable;
    return term.factors.empty() || (lone && std::abs(term.coefficient) == 1);
  };
  const bool safe = std::ranges::all_of(x.terms(), modest) && (is_small(x) || std::ranges::all_of(x.terms(), counts));
  return safe ? std::optional(x) : std::nullopt;
}

std::optional<Value> fold_check(const Program& program, const Node& node) {
  const Node& operand = program[node.operands[0]];
  std::optional<Index> low = bound_of(program, node.operands[0], false);
  std::optional<Index> high = bound_of(program, node.operands[0], true);
  if (operand.op == Op::index) {
    low = high = operand.at[0];
  }
  const bool holds =
      low && high && is_non_negative(*low - node.limits[0]) && is_non_negative(node.limits[1] - 1 - *high);
  return holds || count_of(operand.shape) == 0 ? std::optional(-1) : std::nullopt;
}

std::optional<Value> fold_elementwise(Builder& builder, const Node& node) {
  const Node first = builder[node.operands.front()];
  const Node last = builder[node.operands.back()];
  std::vector<Scalar> constants;
  for (const Value operand : node.operands) {
    if (builder[operand].op == Op::constant) {
      constants.push_back(scalar_of(builder[operand]));
    }
  }
  if (constants.size() == node.operands.size()) {
    return builder.constant(node.shape, apply(node.op, node.function, node.dtype, constants));
  }
  if (node.op == Op::cast || node.op == Op::bitcast) {
    if (first.dtype == node.dtype) {
      return node.operands[0];
    }
    const bool back = first.op == node.op && builder[first.operands[0]].dtype == node.dtype;
    // The way there and back would round what a kernel might otherwise keep wider.
    const bool rounds =
        node.exact && node.dtype == DType::bfloat16 && back && builder[first.operands[0]].op == Op::cast;
    const bool undone = back && !rounds && (node.op == Op::bitcast || holds_all_of(first.dtype, node.dtype));
    return undone ? std::optional(first.operands[0]) : std::nullopt;
  }
  if (node.op == Op::select) {
    const bool known = first.op == Op::constant || node.operands[1] == node.operands[2];
    return known ? std::optional(node.operands[first.bits != 0 ? 1 : 2]) : std::nullopt;
  }
  // Adding 0.0 would turn -0.0 into 0.0.
  const bool unit = node.op == Op::mul || node.op == Op::div;
  const bool zero = node.op == Op::sub || (node.op == Op::add && is_integral(node.dtype));
  if ((unit || zero) && last.op == Op::constant && scalar_of(last) == Scalar::of_integer(node.dtype, unit ? 1 : 0)) {
    return node.operands[0];
  }
  return fold_index_arithmetic(builder, node);
}

} // namespace ingot::compiler

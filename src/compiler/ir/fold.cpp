// The simplifications that look at one node and its operands.
#include <algorithm>

#include "compiler/ir/builder.hpp"
#include "compiler/ir/fold_arithmetic.hpp"
#include "compiler/ir/layout.hpp"
#include "compiler/ir/prove.hpp"

namespace ingot::compiler {
namespace {

// Past this, two maps stay apart with a copy between them. A chain of shuffles would double its index at each link.
constexpr int kMostOperations = 24;

std::optional<Value> fold_view(Builder& builder, const Node& node) {
  Node source = builder[node.operands[0]];
  if (source.shape == node.shape && node.at == variables_of(node.shape)) {
    return node.operands[0];
  }
  const bool maps = source.op == Op::view || source.op == Op::index;
  if (maps || source.op == Op::constant || source.op == Op::empty || source.op == Op::real) {
    Point at = substitute(source.at, node.at);
    if (operations_in(at) > std::max(kMostOperations, operations_in(source.at) + operations_in(node.at))) {
      const Value copy = builder.add({.op = Op::copy,
                                      .dtype = source.dtype,
                                      .shape = source.shape,
                                      .operands = node.operands,
                                      .order = row_major(source.shape.size())});
      return builder.view(copy, node.shape, node.at);
    }
    source.shape = node.shape;
    source.at = std::move(at);
    return builder.add(std::move(source));
  }
  if (source.op == Op::pad) {
    const Point conditions = substitute(source.limits, node.at);
    if (std::ranges::all_of(conditions, is_non_negative)) {
      return builder.view(source.operands[0], node.shape, substitute(source.at, node.at));
    }
    if (std::ranges::any_of(conditions, [](const Index& x) { return is_non_negative(-1 - x); })) {
      return builder.view(source.operands[1], node.shape, node.at);
    }
  }
  return std::nullopt;
}

std::optional<Value> fold_pad(Builder& builder, Node& node) {
  std::erase_if(node.limits, is_non_negative);
  if (builder[node.operands[0]].op == Op::empty ||
      std::ranges::any_of(node.limits, [](const Index& x) { return is_non_negative(-1 - x); })) {
    return node.operands[1];
  }
  return node.limits.empty() ? std::optional(builder.view(node.operands[0], node.shape, node.at)) : std::nullopt;
}

/// `x[1:] += y` ends with such a scatter.
bool puts_back(Builder& builder, const Node& scatter) {
  const Value base = scatter.operands[0];
  const Node update = builder[scatter.operands[1]];
  return scatter.combine == Op::copy && scatter.limits.empty() && update.op == Op::view &&
         update.operands[0] == builder.program.holder(base) &&
         builder.view(base, update.shape, scatter.at) == scatter.operands[1];
}

/// An index that follows from the coordinates, and is always inside its extent, needs no operand.
std::optional<Value> fold_indexed(Builder& builder, Node& node) {
  const Shape domain = node.op == Op::gather ? node.shape : builder[node.operands[1]].shape;
  if (node.op == Op::scatter &&
      (count_of(domain) == 0 || builder[node.operands[1]].op == Op::empty || puts_back(builder, node))) {
    return node.operands[0];
  }
  Point values = variables_of(domain);
  std::vector<Index> extents;
  std::vector<Value> operands(node.operands.begin(), node.operands.end() - static_cast<int>(node.limits.size()));
  for (std::size_t k = 0; k < node.limits.size(); ++k) {
    const Value operand = index_operands(node)[k];
    const auto index = as_index(builder[operand]);
    // Such a scatter could write a place twice, which one without indices never does.
    if (index && is_within(*index, node.limits[k]) && (node.op == Op::gather || count_of(domain) == 1)) {
      values.push_back(*index);
    } else {
      values.push_back(Index::variable(static_cast<int>(domain.size() + extents.size()), node.limits[k]));
      extents.push_back(node.limits[k]);
      operands.push_back(operand);
    }
  }
  if (extents.size() < node.limits.size()) {
    node.at = substitute(node.at, values);
    node.limits = extents;
    node.operands = operands;
  }
  const bool plain = node.op == Op::gather && extents.empty();
  return plain ? std::optional(builder.view(operands[0], node.shape, node.at)) : std::nullopt;
}

std::optional<Value> fold_combination(Builder& builder, const Node& node) {
  const Shape from = builder[node.operands[0]].shape;
  const Index count = node.op == Op::matmul ? from.back() : count_of(sizes_along(from, node.axes));
  if (count == 0) {
    return builder.constant(node.shape, identity_of(node.op == Op::matmul ? Op::add : node.combine, node.dtype));
  }
  // A kernel's threads could not tell such a scan's columns from its rows.
  if (node.op == Op::scan && count.interval().high <= 1) {
    return builder.elementwise(node.combine,
                               {builder.constant(from, identity_of(node.combine, node.dtype)), node.operands[0]});
  }
  // A sum of one -0.0 is 0.0.
  const bool alone = count == 1 && node.op != Op::matmul && !(node.combine == Op::add && is_floating(node.dtype));
  return alone ? std::optional(builder.reshape(node.operands[0], node.shape)) : std::nullopt;
}

} // namespace

std::optional<Value> fold(Builder& builder, Node& node) {
  switch (node.op) {
  case Op::input:
  case Op::empty:
  case Op::step:
  case Op::result:
  case Op::copy:
    return std::nullopt;
  case Op::check:
    return fold_check(builder.program, node);
  default:
    break;
  }
  if (std::ranges::find(node.shape, Index()) != node.shape.end()) {
    return builder.add({.op = Op::empty, .dtype = node.dtype, .shape = node.shape});
  }
  switch (node.op) {
  case Op::index:
    if (const auto value = node.at[0].constant()) {
      return builder.constant(node.shape, Scalar::of_integer(DType::int64, *value));
    }
    return std::nullopt;
  case Op::view:
    return fold_view(builder, node);
  case Op::pad:
    return fold_pad(builder, node);
  case Op::gather:
  case Op::scatter:
    return fold_indexed(builder, node);
  case Op::reduce:
  case Op::scan:
  case Op::matmul:
    return fold_combination(builder, node);
  default:
    return is_elementwise(node.op) ? fold_elementwise(builder, node) : std::nullopt;
  }
}

} // namespace ingot::compiler

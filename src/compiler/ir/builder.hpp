#pragma once

#include <functional>
#include <unordered_map>

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// Adds nodes to a program. Each is simplified first, and one that the program already has is not added again.
class Builder {
public:
  Program program;
  /// The line of the model that new nodes get.
  int source = 0;

  const Node& operator[](Value value) const { return program[value]; }

  /// Gives -1 for a check that cannot fail.
  Value add(Node node);

  Value constant(const Shape& shape, Scalar value);
  Value index(const Shape& shape, const Index& value);
  Value view(Value operand, const Shape& shape, const Point& at);
  /// The same elements in row-major order.
  Value reshape(Value operand, const Shape& shape);
  Value pad(Value operand, Value otherwise, const Point& at, const std::vector<Index>& conditions);
  Value elementwise(Op op, const std::vector<Value>& operands, const Function* function = nullptr);
  /// For Op::reduce and Op::scan.
  Value combine(Op op, Op combiner, Value operand, std::vector<int> axes);

private:
  Value keep(Node node);

  std::unordered_multimap<std::uint64_t, Value> known_;
};

/// A simpler value that equals the node, made with the builder. Without one, the node may have been simplified in
/// place.
std::optional<Value> fold(Builder& builder, Node& node);

/// Gets a node whose operands are already the new program's, and its old value. Gives the new one.
using Rewrite = std::function<Value(Builder&, Node, Value)>;
/// A program of what the results and effects need, with each node rewritten.
Builder rebuild(const Program& program, const Rewrite& rewrite);
/// The same, with every node as it is.
Program pruned(const Program& program);

} // namespace ingot::compiler

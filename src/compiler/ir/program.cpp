#include "compiler/ir/program.hpp"

#include <algorithm>

namespace ingot::compiler {

bool Node::same_value(const Node& other) const {
  const auto key = [](const Node& n) {
    return std::tie(n.op, n.dtype, n.operands, n.shape, n.at, n.limits, n.axes, n.combine, n.function, n.bits, n.number,
                    n.text, n.exact);
  };
  return key(*this) == key(other);
}

std::vector<Value> Program::results() const {
  std::vector<Value> all = outputs;
  for (const auto& [input, value] : writes) {
    all.push_back(value);
  }
  return all;
}

std::optional<Value> Program::overwritten(Value value) const {
  const Node& node = nodes[value];
  if (node.op == Op::result) {
    return holder(nodes[node.operands.front()].operands[node.number]);
  }
  return node.op == Op::scatter ? std::optional(holder(node.operands.front())) : std::nullopt;
}

Value Program::after_step(Value step, int operand) const {
  const std::vector<int>& written = nodes[step].axes;
  const auto found = std::ranges::find(written, operand);
  return found == written.end() ? holder(nodes[step].operands[operand])
                                : step + 1 + static_cast<Value>(found - written.begin());
}

const Node& Program::domain(Value value) const {
  const Node& node = nodes[value];
  if (node.op == Op::scatter) {
    return nodes[node.operands[1]];
  }
  return node.op == Op::reduce || node.op == Op::scan || node.op == Op::check ? nodes[node.operands.front()] : node;
}

std::vector<std::vector<Value>> Program::users() const {
  std::vector<std::vector<Value>> found(nodes.size());
  for (Value value = 0; value < size(); ++value) {
    for (const Value operand : nodes[value].operands) {
      if (found[operand].empty() || found[operand].back() != value) {
        found[operand].push_back(value);
      }
    }
  }
  return found;
}

Point variables_of(const Shape& domain, std::span<const Index> extents) {
  Shape all = domain;
  all.insert(all.end(), extents.begin(), extents.end());
  return variables_of(all);
}

std::span<const Value> index_operands(const Node& node) {
  const bool indexed = node.op == Op::gather || node.op == Op::scatter;
  return std::span(node.operands).last(indexed ? node.limits.size() : 0);
}

} // namespace ingot::compiler

#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

/// Whether the last bit of a float operand can decide the result.
bool jumps(const Node& node) {
  const bool leaves_floats = (node.op == Op::cast && !is_floating(node.dtype)) || node.op == Op::bitcast;
  return leaves_floats || is_comparison(node.op) || node.op == Op::rem ||
         (node.function != nullptr && node.function->jumps);
}

/// A sum has no one right rounding, so nothing is gained by following eager above it.
bool passes_on(const Node& node) {
  const bool sums =
      (node.op == Op::reduce || node.op == Op::scan) && node.combine != Op::min && node.combine != Op::max;
  return !sums && !is_heavy(node.op) && node.op != Op::result;
}

} // namespace

void mark_exact(Program& program) {
  std::vector<bool> reaches(program.nodes.size());
  for (Value value = program.size() - 1; value >= 0; --value) {
    Node& node = program.nodes[value];
    node.exact = node.exact || (reaches[value] && (node.op == Op::cast || node.op == Op::quick_div));
    if (jumps(node) || (reaches[value] && passes_on(node))) {
      for (const Value operand : node.operands) {
        reaches[operand] = is_floating(program[operand].dtype);
      }
    }
  }
}

} // namespace ingot::compiler

#include <algorithm>
#include <set>

#include "compiler/ir/builder.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/ir/simplify.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

// Every element pays for every pad of a chain.
constexpr int kLongestChain = 8;

/// The scatter as a pad, if each axis of its update runs along one axis of the base, at a fixed step.
std::optional<Value> as_pad(Builder& builder, const Node& scatter) {
  const Shape sizes = builder[scatter.operands[1]].shape;
  const Point point = variables_of(scatter.shape);
  Point at(sizes.size());
  std::vector<bool> found(sizes.size());
  std::vector<Index> conditions;
  for (std::size_t axis = 0; axis < point.size(); ++axis) {
    const Index first = fixed_part(scatter.at[axis]);
    const Index moving = scatter.at[axis] - first;
    const Index from_first = point[axis] - first;
    if (moving == 0) {
      conditions.insert(conditions.end(), {from_first, -from_first});
      continue;
    }
    const auto& [step, factors] = moving.terms().front();
    const bool lone = moving.terms().size() == 1 && factors.size() == 1 && factors[0]->kind == Atom::Kind::variable;
    if (!lone || step < 1 || found[factors[0]->id]) {
      return std::nullopt;
    }
    const int own = factors[0]->id;
    found[own] = true;
    at[own] = floor_div(from_first, step);
    conditions.insert(conditions.end(), {from_first, step * sizes[own] - 1 - from_first, -floor_mod(from_first, step)});
  }
  for (std::size_t own = 0; own < sizes.size(); ++own) {
    if (!found[own] && sizes[own].interval().high > 1) {
      return std::nullopt;
    }
    conditions.push_back(found[own] ? Index() : sizes[own] - 1);
  }
  return builder.pad(scatter.operands[1], scatter.operands[0], at, conditions);
}

bool is_plain_scatter(const Node& node) {
  return node.op == Op::scatter && node.limits.empty() && node.combine == Op::copy;
}

} // namespace

void pad_boxes(Program& program) {
  // By value: how many scatters in a row build on it.
  std::vector<int> above(program.nodes.size());
  // Whether one of those needs a kernel. Templates write their results into the boxes themselves.
  std::vector<bool> copies(program.nodes.size());
  for (Value value = program.size() - 1; value >= 0; --value) {
    if (is_plain_scatter(program[value])) {
      int& count = above[*program.overwritten(value)];
      count = std::max(count, above[value] + 1);
      copies[value] = copies[value] || !is_epilogue(program, program[value].operands[1]);
      copies[*program.overwritten(value)] = copies[*program.overwritten(value)] || copies[value];
    }
  }
  std::set<int> written;
  for (const auto& [input, value] : program.writes) {
    written.insert(input);
  }
  const auto is_wanted = [&](const Node& base, Value old) {
    const bool in_memory =
        base.op == Op::scatter || base.op == Op::result || (base.op == Op::input && written.contains(base.number));
    return above[old] < kLongestChain && (copies[old] || base.op != Op::empty) && !in_memory;
  };
  const auto rewrite = [&](Builder& builder, Node node, Value old) {
    const bool wanted = is_plain_scatter(node) && is_wanted(builder[builder.program.holder(node.operands[0])], old);
    const std::optional<Value> pad = wanted ? as_pad(builder, node) : std::nullopt;
    return pad ? *pad : builder.add(std::move(node));
  };
  program = pruned(rebuild(program, rewrite).program);
}

} // namespace ingot::compiler

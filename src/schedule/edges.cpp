#include "schedule/edges.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "schedule/footprint.hpp"

namespace ingot::schedule {
namespace {

struct Touch {
  std::uint32_t node;
  std::optional<Footprint> footprint;
};

struct History {
  std::vector<Touch> reads;
  std::vector<Touch> writes;
};

void add_conflicts(const Touch& touch, const std::vector<Touch>& past, const Dag& dag,
                   std::vector<std::uint32_t>& earlier) {
  for (const Touch& other : std::views::reverse(past)) {
    // Only saves proofs: the graph drops implied edges in any case.
    const bool implied = !earlier.empty() && dag.reaches(other.node, earlier.back());
    if (!implied && !(touch.footprint && other.footprint && provably_disjoint(*touch.footprint, *other.footprint))) {
      earlier.push_back(other.node);
    }
  }
}

} // namespace

Dag derive_edges(std::span<const Step* const> steps, std::span<const Polynomial> exprs) {
  Dag dag;
  std::unordered_map<std::uint32_t, History> buffers;
  for (const Step* step : steps) {
    std::vector<Touch> touches;
    std::vector<std::uint32_t> earlier;
    for (const Operand& operand : step->operands) {
      touches.push_back({dag.size(), footprint_of(operand, exprs)});
      const History& history = buffers[operand.buffer];
      add_conflicts(touches.back(), history.writes, dag, earlier);
      if (writes(operand.access)) {
        add_conflicts(touches.back(), history.reads, dag, earlier);
      }
    }
    for (std::size_t i = 0; i < touches.size(); ++i) {
      History& history = buffers[step->operands[i].buffer];
      (writes(step->operands[i].access) ? history.writes : history.reads).push_back(std::move(touches[i]));
    }
    dag.add_node(std::move(earlier));
  }
  return dag;
}

} // namespace ingot::schedule

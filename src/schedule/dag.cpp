#include "schedule/dag.hpp"

#include <algorithm>
#include <functional>
#include <utility>

namespace ingot::schedule {

void Dag::add_node(std::vector<std::uint32_t> earlier) {
  std::vector<std::uint64_t> ancestors((size() + 63) / 64);
  std::vector<std::uint32_t> parents;
  // Latest first, so that a node is already marked when another candidate implies it.
  std::ranges::sort(earlier, std::greater{});
  for (const std::uint32_t node : earlier) {
    const std::uint64_t bit = std::uint64_t{1} << (node % 64);
    if ((ancestors[node / 64] & bit) == 0) {
      parents.push_back(node);
      ancestors[node / 64] |= bit;
      std::transform(ancestors_[node].begin(), ancestors_[node].end(), ancestors.begin(), ancestors.begin(),
                     std::bit_or{});
    }
  }
  parents_.push_back(std::move(parents));
  ancestors_.push_back(std::move(ancestors));
}

Dag among(const Dag& dag, std::span<const std::uint32_t> nodes) {
  Dag result;
  // For each node: itself if it stays, and otherwise the nearest above it that do.
  std::vector<std::vector<std::uint32_t>> stand_ins(dag.size());
  for (std::uint32_t node = 0; result.size() < nodes.size(); ++node) {
    std::vector<std::uint32_t>& own = stand_ins[node];
    for (const std::uint32_t parent : dag.parents(node)) {
      std::ranges::copy_if(stand_ins[parent], std::back_inserter(own),
                           [&](std::uint32_t other) { return std::ranges::count(own, other) == 0; });
    }
    if (node == nodes[result.size()]) {
      result.add_node(std::exchange(own, {result.size()}));
    }
  }
  return result;
}

Dag bound_lanes(const Dag& dag, std::size_t lanes) {
  Dag result;
  std::vector<std::uint32_t> tails; // The last node of each lane.
  std::vector<std::uint32_t> depths;
  const auto depth_of = [&](std::uint32_t node) { return depths[node]; };
  for (std::uint32_t node = 0; node < dag.size(); ++node) {
    std::vector<std::uint32_t> earlier(dag.parents(node).begin(), dag.parents(node).end());
    const auto is_done = [&](std::uint32_t tail) {
      return std::ranges::any_of(earlier,
                                 [&](std::uint32_t other) { return other == tail || result.reaches(tail, other); });
    };
    // The deepest lane that costs no edge, which leaves the shallow ones to nodes that could start sooner.
    std::ranges::sort(tails, std::greater{}, depth_of);
    auto lane = std::ranges::find_if(tails, is_done);
    if (lane == tails.end() && tails.size() < lanes) {
      lane = tails.insert(lane, node);
    } else if (lane == tails.end()) {
      earlier.push_back(*--lane);
    }
    *lane = node;
    depths.push_back(earlier.empty() ? 0 : depth_of(std::ranges::max(earlier, {}, depth_of)) + 1);
    result.add_node(std::move(earlier));
  }
  return result;
}

} // namespace ingot::schedule

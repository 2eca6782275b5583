#include "schedule/dag.hpp"

#include <algorithm>
#include <bit>
#include <functional>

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

bool Dag::joins_all(std::uint32_t node) const {
  std::uint32_t count = 0;
  for (const std::uint64_t word : ancestors_[node]) {
    count += static_cast<std::uint32_t>(std::popcount(word));
  }
  return count == node;
}

} // namespace ingot::schedule

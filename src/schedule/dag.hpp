#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ingot::schedule {

/// The order among the steps of one segment. Edges run from lower to higher nodes, and none is implied by others.
class Dag {
public:
  /// Adds the next node, which must follow each of `earlier`.
  void add_node(std::vector<std::uint32_t> earlier);

  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(parents_.size()); }
  [[nodiscard]] std::span<const std::uint32_t> parents(std::uint32_t node) const { return parents_[node]; }
  /// Whether a path leads from `from` to `to`.
  [[nodiscard]] bool reaches(std::uint32_t from, std::uint32_t to) const {
    return from < to && ((ancestors_[to][from / 64] >> (from % 64)) & 1U) != 0;
  }

private:
  std::vector<std::vector<std::uint32_t>> parents_;
  std::vector<std::vector<std::uint64_t>> ancestors_;
};

/// The order among these nodes alone, which rise. Each is numbered by its place among them.
Dag among(const Dag& dag, std::span<const std::uint32_t> nodes);

/// The same order, with edges added where needed so that at most `lanes` nodes can run at once.
Dag bound_lanes(const Dag& dag, std::size_t lanes);

} // namespace ingot::schedule

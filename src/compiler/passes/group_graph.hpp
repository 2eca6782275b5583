#pragma once

#include <set>

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// Groups while they still grow, and which must run before which. It never has a cycle.
class GroupGraph {
public:
  struct Vertex {
    Group group;
    /// Barriers cut the program into segments, which run in order.
    int segment = 0;
    std::set<Value> reads;
    std::set<Value> overwrites;
    std::set<int> followers;
  };

  std::vector<Vertex> vertices;

  /// Makes `later` follow each of the others.
  void link(const std::set<int>& earlier, int later);
  /// Whether that is sure to make no cycle. The search is short, so that fusion takes linear time.
  [[nodiscard]] bool can_link(const std::set<int>& earlier, int later) const;
  /// In an order that is valid to run, and as near to that of their making as possible.
  [[nodiscard]] std::vector<Group> ordered() const;
};

} // namespace ingot::compiler

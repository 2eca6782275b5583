#include "compiler/passes/group_graph.hpp"

#include "base/error.hpp"

namespace ingot::compiler {

void GroupGraph::link(const std::set<int>& earlier, int later) {
  for (const int vertex : earlier) {
    if (vertex != later) {
      vertices[vertex].followers.insert(later);
    }
  }
}

bool GroupGraph::can_link(const std::set<int>& earlier, int later) const {
  constexpr std::size_t kMostVisited = 128;
  std::set<int> seen;
  std::vector<int> pending{later};
  while (!pending.empty()) {
    const int vertex = pending.back();
    pending.pop_back();
    for (const int follower : vertices[vertex].followers) {
      if (earlier.contains(follower) || seen.size() == kMostVisited) {
        return false;
      }
      if (seen.insert(follower).second) {
        pending.push_back(follower);
      }
    }
  }
  return true;
}

std::vector<Group> GroupGraph::ordered() const {
  std::vector<int> waiting(vertices.size());
  for (const Vertex& vertex : vertices) {
    for (const int follower : vertex.followers) {
      ++waiting[follower];
    }
  }
  std::set<std::pair<int, int>> ready;
  for (std::size_t index = 0; index < vertices.size(); ++index) {
    if (waiting[index] == 0) {
      ready.emplace(vertices[index].segment, index);
    }
  }
  std::vector<Group> groups;
  while (!ready.empty()) {
    const Vertex& vertex = vertices[ready.extract(ready.begin()).value().second];
    groups.push_back(vertex.group);
    for (const int follower : vertex.followers) {
      if (--waiting[follower] == 0) {
        ready.emplace(vertices[follower].segment, follower);
      }
    }
  }
  if (groups.size() != vertices.size()) {
    fail(Fault::internal, "the compiler fused kernels that wait for one another");
  }
  return groups;
}

} // namespace ingot::compiler

#pragma once

#include <array>
#include <memory>
#include <vector>

#include "run/graph_builder.hpp"
#include "run/segment_graph.hpp"

namespace ingot::run {

/// The graphs of one segment, or of its head, in one context.
///
/// A size class is all the sizes at which the segment launches the same kernels. One graph serves a class, and the
/// device patches it for each call. The first size, and any that comes several times in a row, gets a graph of its own,
/// which needs no such patch. Keys only steer that choice: a graph is always compared with the records themselves.
///
/// Only an entry's first call waits for a graph to be built. A later one orders it, and runs without it.
class GraphCache {
public:
  struct Request {
    Environment& environment;
    const BoundSegment& segment;
    const std::shared_ptr<const schedule::Dag>& dag;
    device::Stream stream;
    Part part;
    bool may_capture = false;
    bool may_wait = false; ///< for a graph to be built
  };

  /// Takes in the graph that an earlier call ordered, if it is ready.
  void collect();

  /// Notes a call's size, and says whether `launch_own` is worth trying.
  bool settles(const device::Device& device, std::uint64_t size_key);
  /// These run the part, or return false, having launched nothing. A size's own graph is of the whole segment.
  bool launch_own(const Request& request, std::uint64_t size_key);
  bool launch_class(const Request& request);
  /// Builds the graph of the part's class, if there is room to spare, and says whether it did. Its addresses need not
  /// be real.
  bool anticipate(const Request& request);

  [[nodiscard]] bool empty() const { return entries_.empty() && !ordered_.graph; }
  /// Whether this size has a graph of its own.
  [[nodiscard]] bool knows(std::uint64_t size_key) const;

private:
  struct Entry {
    std::unique_ptr<SegmentGraph> graph;
    device::Patcher patcher = device::Patcher::host;
    std::uint64_t key = 0; ///< of its size if the host patches it, and else of its class
    std::uint64_t used = 0;
  };

  [[nodiscard]] bool is_full(const Request& request) const {
    return entries_.size() >= request.environment.options.max_graphs;
  }
  Entry* find(const Request& request, device::Patcher patcher, std::uint64_t key);
  /// Null unless it is ready at once. None is built that would not pay, or that the budget has no room for.
  Entry* build(const Request& request, device::Patcher patcher, std::uint64_t key);
  bool launch(const Request& request, Entry* entry);
  /// Notes a key that had no graph, and gives how often it has missed lately.
  std::int64_t note_miss(std::uint64_t key);

  std::vector<Entry> entries_;
  std::array<std::uint64_t, 64> misses_{};
  std::size_t miss_count_ = 0;
  std::uint64_t last_size_ = 0;
  std::uint64_t repeats_ = 0; ///< of `last_size_`, in a row
  std::uint64_t clock_ = 0;
  Entry ordered_;
  GraphBuilder builder_; ///< after `ordered_`, which its thread uses
};

} // namespace ingot::run

#pragma once

#include <array>
#include <memory>
#include <vector>

#include "run/segment_graph.hpp"

namespace ingot::run {

/// The graphs of one segment in one context.
///
/// Building costs several times as much as patching, so sizes that come and go all patch one graph, and only a size
/// that keeps coming back gets a graph of its own. Keys only steer that choice: a graph is always compared with the
/// records themselves, so two sizes with one key are merely slower.
class GraphCache {
public:
  /// Runs the segment, or returns false, having launched nothing, when direct launches are the cheaper way.
  bool launch(Environment& environment, const BoundSegment& segment, const std::shared_ptr<const schedule::Dag>& dag,
              std::uint64_t key, device::Stream stream);

  /// Whether some graph last ran with this key.
  [[nodiscard]] bool knows(std::uint64_t key) const;

private:
  struct Entry {
    std::unique_ptr<SegmentGraph> graph;
    std::uint64_t key = 0;
    std::uint64_t used = 0;
    bool kept = false; ///< its key has come back, so other sizes patch it only as a last resort
  };

  /// Notes a key that had no graph, and says whether it is a frequent one.
  bool note_miss(std::uint64_t key);
  Entry* choose_to_patch(const BoundSegment& segment, const schedule::Dag& dag);
  std::size_t run(Entry& entry, const BoundSegment& segment, device::Stream stream);

  std::vector<Entry> entries_;
  std::array<std::uint64_t, 16> misses_{};
  std::size_t miss_count_ = 0;
  std::uint64_t clock_ = 0;
};

} // namespace ingot::run

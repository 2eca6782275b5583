#pragma once

#include <array>
#include <memory>
#include <vector>

#include "run/segment_graph.hpp"

namespace ingot::run {

/// The graphs of one segment in one context.
///
/// Building a node costs several times as much as patching its grid or kernel, and that several times as much as
/// patching only its arguments. So sizes that come and go patch a graph that is there, if possible one with their grids
/// and kernels, and only a size or a set of grids that keeps coming back gets a graph of its own. Keys only steer that
/// choice: a graph is always compared with the records themselves, so two sizes with one key are merely slower.
class GraphCache {
public:
  /// Runs the segment, or returns false, having launched nothing, when direct launches are the cheaper way.
  bool launch(Environment& environment, const BoundSegment& segment, const std::shared_ptr<const schedule::Dag>& dag,
              std::uint64_t size_key, device::Stream stream, bool may_capture);

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  /// Whether some graph last ran with this key.
  [[nodiscard]] bool knows(std::uint64_t size_key) const;

private:
  struct Entry {
    std::unique_ptr<SegmentGraph> graph;
    std::uint64_t size_key = 0;
    std::uint64_t grid_key = 0;
    std::uint64_t used = 0;
    std::uint64_t hits = 0; ///< since its size last changed
  };

  /// The last few keys that had no graph.
  class Misses {
  public:
    /// Notes one, and says whether it is frequent.
    bool note(std::uint64_t key);

  private:
    std::array<std::uint64_t, 16> keys_{};
    std::size_t count_ = 0;
  };

  struct Request {
    Environment& environment;
    const BoundSegment& segment;
    const std::shared_ptr<const schedule::Dag>& dag;
    std::uint64_t size_key;
    device::Stream stream;
    bool may_capture;
  };

  bool launch_new_size(const Request& request);
  bool launch_unpatched(const Request& request);
  Entry* choose_to_patch(const Request& request, std::uint64_t grid_key);
  /// Builds and runs a graph, or returns false when the budget has no room for one.
  bool build(const Request& request, bool for_one_size);
  [[nodiscard]] bool has_room(const Request& request) const;
  void patch(const Request& request, Entry& entry);
  std::size_t run(const Request& request, Entry& entry);

  std::vector<Entry> entries_;
  Misses sizes_;
  Misses grids_;
  std::uint64_t clock_ = 0;
};

} // namespace ingot::run

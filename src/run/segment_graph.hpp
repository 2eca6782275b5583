#pragma once

#include <memory>
#include <vector>

#include "run/bindings.hpp"
#include "run/charge.hpp"

namespace ingot::run {

/// One segment as an executable graph, with a copy of the records that it holds.
///
/// A graph that will be patched for every call is built in pieces that double in length. The GPU then runs one piece
/// while the host patches the next, so a new size delays the call by the first piece's patches alone.
class SegmentGraph {
public:
  /// What a graph of the segment counts against the budget. Drivers do not tell, so this is an allowance for each node.
  static std::int64_t cost(const BoundSegment& segment) { return std::ssize(segment.launches) * (8 << 10); }

  SegmentGraph(Environment& environment, const BoundSegment& segment, const std::shared_ptr<const schedule::Dag>& dag,
               bool in_pieces, Charge charge);
  SegmentGraph(const SegmentGraph&) = delete;
  SegmentGraph& operator=(const SegmentGraph&) = delete;
  ~SegmentGraph();

  /// Whether patches can make it run the segment as it is now bound.
  [[nodiscard]] bool accepts(const BoundSegment& segment, const schedule::Dag& dag) const;

  /// How many nodes `launch` would patch.
  [[nodiscard]] std::size_t differences(const BoundSegment& segment) const;

  /// Patches what differs, launches, and returns how many nodes it patched. After an exception it must not be used.
  std::size_t launch(const BoundSegment& segment, device::Stream stream);

  [[nodiscard]] bool in_pieces() const { return pieces_.size() > 1; }
  /// Its edges were those of a layout that has been replaced.
  [[nodiscard]] bool obsolete() const { return dag_.expired(); }

private:
  struct Piece {
    std::uint32_t begin;
    std::uint32_t end;
    std::unique_ptr<device::Graph> graph;
  };

  Environment& environment_;
  Charge charge_;
  std::weak_ptr<const schedule::Dag> dag_;
  std::vector<device::Launch> launches_;
  std::uint64_t clock_; ///< the segment's, when the two last agreed
  std::vector<Piece> pieces_;
};

} // namespace ingot::run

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
///
/// Only a capture can make a node of a library call. Where `may_capture` forbids that, the call is launched directly
/// between two pieces, with any few steps beside it.
class SegmentGraph {
public:
  /// Up to this many steps, a graph saves too little to pay for building it.
  static constexpr std::size_t kDirectSteps = 2;

  /// Whether the segment has enough steps in a row for a graph to be cheaper than direct launches.
  static bool pays(const BoundSegment& segment, bool may_capture);
  /// What a graph of the segment counts against the budget. Drivers do not tell, so this is an allowance for each node.
  static std::int64_t cost(const BoundSegment& segment) { return std::ssize(segment.launches) * (8 << 10); }

  SegmentGraph(Environment& environment, const BoundSegment& segment, const std::shared_ptr<const schedule::Dag>& dag,
               bool in_pieces, bool may_capture, Charge charge);
  SegmentGraph(const SegmentGraph&) = delete;
  SegmentGraph& operator=(const SegmentGraph&) = delete;
  ~SegmentGraph();

  /// Whether patches can make it run the segment as it is now bound.
  [[nodiscard]] bool accepts(const BoundSegment& segment, const schedule::Dag& dag, bool may_capture) const;

  /// How many nodes `launch` would patch.
  [[nodiscard]] std::size_t differences(const BoundSegment& segment) const;

  /// Patches what differs, launches, and returns how many nodes it patched. After an exception it must not be used.
  std::size_t launch(const BoundSegment& segment, device::Stream stream);

  /// Whether it has more pieces than its library calls need.
  [[nodiscard]] bool in_pieces() const { return in_pieces_; }
  /// Its edges were those of a layout that has been replaced.
  [[nodiscard]] bool obsolete() const { return dag_.expired(); }

private:
  struct Piece {
    std::uint32_t begin;
    std::uint32_t end;
    std::unique_ptr<device::Graph> graph; ///< null for direct launches
  };

  Environment& environment_;
  Charge charge_;
  std::weak_ptr<const schedule::Dag> dag_;
  std::vector<device::Launch> launches_;
  std::uint64_t clock_; ///< the segment's, when the two last agreed
  std::vector<Piece> pieces_;
  bool in_pieces_ = false;
  bool direct_library_ = false; ///< some library call is no node
};

} // namespace ingot::run

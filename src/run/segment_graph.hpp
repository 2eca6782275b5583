#pragma once

#include <memory>
#include <vector>

#include "run/bindings.hpp"
#include "run/charge.hpp"

namespace ingot::run {

/// A segment, or a part of one, as an executable graph, with a copy of the records that it holds. Patches change its
/// arguments and grids, and never its kernels. Steps with nothing to launch are left out.
///
/// What a graph can't hold is launched directly between two pieces, with any few steps beside it.
class SegmentGraph {
public:
  /// Up to this many steps, a graph saves too little to pay for building it.
  static constexpr std::size_t kDirectSteps = 2;

  struct Form {
    device::Patcher patcher;
    bool may_capture; ///< only a capture can make a node of a library call
    Part part;
  };

  /// Whether the segment has enough steps in a row for a graph to be cheaper than direct launches.
  static bool pays(const BoundSegment& segment, Form form);
  /// What a graph counts against the budget. Drivers do not tell, so this is an allowance for each node.
  static std::int64_t cost(std::size_t nodes) { return static_cast<std::int64_t>(nodes) * (8 << 10); }

  /// Only copies the records. It can't be used before build(), which any thread may run.
  SegmentGraph(Environment& environment, const BoundSegment& segment, const std::shared_ptr<const schedule::Dag>& dag,
               Form form, Charge charge);
  SegmentGraph(const SegmentGraph&) = delete;
  SegmentGraph& operator=(const SegmentGraph&) = delete;
  ~SegmentGraph();

  void build(const schedule::Dag& dag, device::Stream stream);
  /// Whether building it captures a stream.
  [[nodiscard]] bool captures() const {
    return form_.patcher == device::Patcher::host && form_.may_capture && calls_library_;
  }

  /// Whether patches can make it run the segment as it is now bound, in that order.
  [[nodiscard]] bool accepts(const BoundSegment& segment, const std::shared_ptr<const schedule::Dag>& dag,
                             bool may_capture);

  /// Patches what differs, launches, and returns how many nodes it patched. After an exception it must not be used.
  std::size_t launch(const BoundSegment& segment, device::Stream stream);

private:
  struct Piece {
    std::uint32_t begin;
    std::uint32_t end;
    std::unique_ptr<device::Graph> graph; ///< null for direct launches
  };

  bool keeps_order(const std::shared_ptr<const schedule::Dag>& dag);

  Environment& environment_;
  Charge charge_;
  Form form_;
  std::uint32_t lanes_;
  std::vector<std::uint32_t> steps_; ///< for each node, its place in the segment
  std::vector<device::Launch> launches_;
  schedule::Dag order_;
  std::weak_ptr<const schedule::Dag> dag_; ///< the last that `order_` was found to keep
  std::uint64_t clock_ = 0;                ///< the segment's, when the two last agreed
  std::vector<Piece> pieces_;
  bool calls_library_ = false;
};

} // namespace ingot::run

#include "run/segment_graph.hpp"

namespace ingot::run {
namespace {

constexpr std::uint32_t kFirstPiece = 6;

/// Where a piece that should have `length` nodes ends: at a node that waits for all before it anyway.
std::uint32_t piece_end(const schedule::Dag& dag, std::uint32_t begin, std::uint32_t length) {
  for (std::uint32_t end = begin + length; end + kFirstPiece <= dag.size(); ++end) {
    if (dag.joins_all(end)) {
      return end;
    }
  }
  return dag.size();
}

} // namespace

SegmentGraph::SegmentGraph(Environment& environment, const BoundSegment& segment,
                           const std::shared_ptr<const schedule::Dag>& dag, bool in_pieces, Charge charge)
    : environment_(environment), charge_(std::move(charge)), dag_(dag), launches_(segment.launches),
      clock_(segment.clock) {
  const schedule::Dag order = bound_lanes(*dag, segment.lanes);
  std::vector<device::Edge> edges;
  for (std::uint32_t begin = 0; begin < order.size(); begin = pieces_.back().end) {
    const std::uint32_t end = in_pieces ? piece_end(order, begin, begin + kFirstPiece) : order.size();
    edges.clear();
    for (std::uint32_t node = begin; node < end; ++node) {
      for (const std::uint32_t parent : order.parents(node)) {
        if (parent >= begin) {
          edges.push_back({parent - begin, node - begin});
        }
      }
    }
    pieces_.push_back(
        {begin, end, environment.device.build_graph(std::span(launches_).subspan(begin, end - begin), edges)});
  }
  ++environment_.counters.graphs;
  ++environment_.counters.graph_builds;
}

SegmentGraph::~SegmentGraph() { --environment_.counters.graphs; }

bool SegmentGraph::accepts(const BoundSegment& segment, const schedule::Dag& dag) const {
  if (&dag != dag_.lock().get()) {
    return false;
  }
  for (const auto& [begin, end, graph] : pieces_) {
    for (std::uint32_t node = begin; node < end && segment.clock != clock_; ++node) {
      if (segment.made_at[node] > clock_ && !graph->accepts(node - begin, segment.launches[node]) &&
          launches_[node] != segment.launches[node]) {
        return false;
      }
    }
  }
  return true;
}

std::size_t SegmentGraph::differences(const BoundSegment& segment) const {
  std::size_t count = 0;
  for (std::size_t node = 0; node < launches_.size(); ++node) {
    count += segment.made_at[node] > clock_ && launches_[node] != segment.launches[node] ? 1 : 0;
  }
  return count;
}

std::size_t SegmentGraph::launch(const BoundSegment& segment, device::Stream stream) {
  std::size_t patched = 0;
  for (const auto& [begin, end, graph] : pieces_) {
    for (std::uint32_t node = begin; node < end && segment.clock != clock_; ++node) {
      if (segment.made_at[node] > clock_ && launches_[node] != segment.launches[node]) {
        launches_[node] = segment.launches[node];
        graph->update(node - begin, launches_[node]);
        ++patched;
      }
    }
    graph->launch(stream);
  }
  clock_ = segment.clock;
  return patched;
}

} // namespace ingot::run

#include "run/segment_graph.hpp"

#include <algorithm>

namespace ingot::run {
namespace {

constexpr std::uint32_t kFirstPiece = 6;

/// Where a piece that should have `length` nodes ends: at a node that waits for all before it anyway.
std::uint32_t piece_end(const schedule::Dag& dag, std::uint32_t begin, std::uint32_t length, std::uint32_t limit) {
  for (std::uint32_t end = begin + length; end + kFirstPiece <= limit; ++end) {
    if (dag.joins_all(end)) {
      return end;
    }
  }
  return limit;
}

bool is_library(const device::Launch& launch) { return launch.kind == device::Launch::Kind::library; }

} // namespace

bool SegmentGraph::pays(const BoundSegment& segment, bool may_capture) {
  std::size_t run = 0;
  return std::ranges::any_of(segment.launches, [&](const device::Launch& launch) {
    run = is_library(launch) && !may_capture ? 0 : run + 1;
    return run > kDirectSteps;
  });
}

SegmentGraph::SegmentGraph(Environment& environment, const BoundSegment& segment,
                           const std::shared_ptr<const schedule::Dag>& dag, bool in_pieces, bool may_capture,
                           Charge charge)
    : environment_(environment), charge_(std::move(charge)), dag_(dag), launches_(segment.launches),
      clock_(segment.clock) {
  const schedule::Dag order = bound_lanes(*dag, segment.lanes);
  std::vector<device::Edge> edges;
  for (std::uint32_t begin = 0; begin < order.size(); begin = pieces_.back().end) {
    const auto next =
        may_capture ? launches_.end() : std::find_if(launches_.begin() + begin, launches_.end(), is_library);
    const auto library = static_cast<std::uint32_t>(next - launches_.begin());
    direct_library_ |= next != launches_.end();
    if (library - begin <= kDirectSteps) {
      pieces_.push_back({begin, std::min(library + 1, order.size()), nullptr});
      continue;
    }
    const std::uint32_t end = in_pieces ? piece_end(order, begin, begin + kFirstPiece, library) : library;
    in_pieces_ |= end != library;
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

bool SegmentGraph::accepts(const BoundSegment& segment, const schedule::Dag& dag, bool may_capture) const {
  if (&dag != dag_.lock().get() || (may_capture && direct_library_)) {
    return false;
  }
  for (const auto& [begin, end, graph] : pieces_) {
    for (std::uint32_t node = begin; node < end && segment.clock != clock_; ++node) {
      if (segment.made_at[node] <= clock_) {
        continue;
      }
      const device::Launch& launch = segment.launches[node];
      const bool allowed = may_capture || !is_library(launch);
      if (graph ? !(allowed && graph->accepts(node - begin, launch)) && launches_[node] != launch
                : is_library(launch) != is_library(launches_[node])) {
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
        if (graph) {
          graph->update(node - begin, launches_[node]);
          ++patched;
        }
      }
    }
    if (graph) {
      graph->launch(stream);
      continue;
    }
    for (const device::Launch& launch : std::span(launches_).subspan(begin, end - begin)) {
      environment_.device.launch(launch, stream);
      environment_.counters.direct_launches += launch.kind != device::Launch::Kind::nothing ? 1 : 0;
    }
  }
  clock_ = segment.clock;
  return patched;
}

} // namespace ingot::run

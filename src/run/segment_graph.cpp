#include "run/segment_graph.hpp"

#include <algorithm>

namespace ingot::run {
namespace {

using device::Launch;

bool can_be_node(const Launch& launch, SegmentGraph::Form form) {
  if (form.patcher == device::Patcher::host) {
    return form.may_capture || launch.kind != Launch::Kind::library;
  }
  return launch.is_plain();
}

} // namespace

bool SegmentGraph::pays(const BoundSegment& segment, Form form) {
  std::size_t run = 0;
  return std::ranges::any_of(segment.of(form.part), [&](const Launch& launch) {
    run = launch.kind == Launch::Kind::nothing ? run : can_be_node(launch, form) ? run + 1 : 0;
    return run > kDirectSteps;
  });
}

SegmentGraph::SegmentGraph(Environment& environment, const BoundSegment& segment,
                           const std::shared_ptr<const schedule::Dag>& dag, Form form, Charge charge)
    : environment_(environment), charge_(std::move(charge)), form_(form), lanes_(segment.lanes), dag_(dag) {
  for (std::uint32_t step = form.part.begin; step < form.part.end; ++step) {
    if (segment.launches[step].kind != Launch::Kind::nothing) {
      steps_.push_back(step);
      calls_library_ |= launches_.emplace_back(segment.launches[step]).kind == Launch::Kind::library;
    }
  }
  ++environment_.counters.graphs;
}

void SegmentGraph::build(const schedule::Dag& dag, device::Stream stream) {
  order_ = bound_lanes(among(dag, steps_), lanes_);
  std::vector<device::Edge> edges;
  for (std::uint32_t begin = 0; begin < order_.size(); begin = pieces_.back().end) {
    std::uint32_t end = begin;
    edges.clear();
    for (; end < order_.size() && can_be_node(launches_[end], form_); ++end) {
      for (const std::uint32_t parent : order_.parents(end)) {
        if (parent >= begin) {
          edges.push_back({parent - begin, end - begin});
        }
      }
    }
    const auto nodes = std::span(launches_).subspan(begin, end - begin);
    const bool follows = form_.patcher == device::Patcher::device && form_.part.begin + begin > 0;
    const device::Patcher patcher = follows ? device::Patcher::device_early : form_.patcher;
    pieces_.push_back(nodes.size() <= kDirectSteps
                          ? Piece{begin, std::min(end + 1, order_.size()), nullptr}
                          : Piece{begin, end, environment_.device.build_graph(nodes, edges, patcher, stream)});
  }
  ++environment_.counters.graph_builds;
}

SegmentGraph::~SegmentGraph() { --environment_.counters.graphs; }

bool SegmentGraph::keeps_order(const std::shared_ptr<const schedule::Dag>& dag) {
  if (dag == dag_.lock()) {
    return true;
  }
  const schedule::Dag wanted = among(*dag, steps_);
  for (std::uint32_t node = 0; node < wanted.size(); ++node) {
    if (!std::ranges::all_of(wanted.parents(node), [&](std::uint32_t other) { return order_.reaches(other, node); })) {
      return false;
    }
  }
  dag_ = dag;
  return true;
}

bool SegmentGraph::accepts(const BoundSegment& segment, const std::shared_ptr<const schedule::Dag>& dag,
                           bool may_capture) {
  const bool by_host = form_.patcher == device::Patcher::host;
  const bool captured = captures();
  if ((by_host && calls_library_ && may_capture && !captured) || !keeps_order(dag)) {
    return false;
  }
  const bool patches = environment_.device.patches_graphs();
  std::size_t node = 0;
  for (std::uint32_t step = form_.part.begin; step < form_.part.end && segment.clock != clock_; ++step) {
    const Launch& launch = segment.launches[step];
    if (node == steps_.size() || steps_[node] != step) {
      if (launch.kind != Launch::Kind::nothing) {
        return false;
      }
    } else if (const Launch& held = launches_[node++]; segment.made_at[step] > clock_) {
      // The driver does not apply all of another routine's launch attributes, such as its cluster size.
      const bool fixed = !patches || (captured && held.routine && !(may_capture && launch.routine == held.routine));
      // The device cannot patch shared memory, and with too much of it some blocks would wait for others to end.
      if ((fixed ? launch != held : !launch.is_like(held)) || (!by_host && held.shared > launch.shared)) {
        return false;
      }
    }
  }
  return true;
}

std::size_t SegmentGraph::launch(const BoundSegment& segment, device::Stream stream) {
  std::size_t patched = 0;
  for (const auto& [begin, end, graph] : pieces_) {
    if (!graph) {
      for (const std::uint32_t step : std::span(steps_).subspan(begin, end - begin)) {
        environment_.device.launch(segment.launches[step], stream);
      }
      environment_.counters.direct_launches += end - begin;
      continue;
    }
    for (std::uint32_t node = begin; node < end && segment.clock != clock_; ++node) {
      if (const Launch& launch = segment.launches[steps_[node]];
          segment.made_at[steps_[node]] > clock_ && launches_[node] != launch) {
        graph->update(node - begin, launches_[node], launch);
        const std::uint32_t shared = form_.patcher == device::Patcher::host ? launch.shared : launches_[node].shared;
        launches_[node] = launch;
        launches_[node].shared = shared;
        ++patched;
      }
    }
    graph->launch(stream);
  }
  clock_ = segment.clock;
  return patched;
}

} // namespace ingot::run

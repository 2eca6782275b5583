#include "run/flow_graphs.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "run/segment_graph.hpp"

namespace ingot::run {

using device::FlowNode;
using device::Launch;

bool FlowGraphs::bind(const Flow& flow, Bindings& bindings) {
  const auto next = [&](FlowNode::Kind kind) -> Launch& {
    wanted_.resize(std::max(wanted_.size(), ++count_));
    wanted_[count_ - 1].kind = kind;
    return wanted_[count_ - 1].launch;
  };
  static const Launch empty;
  count_ = 0;
  for (const Flow::Item& item : flow.items) {
    if (item.kind != FlowNode::Kind::launch) {
      Launch& launch = next(item.kind) = empty;
      if (item.flag != nullptr) {
        launch.args.push_back(device::to_word(bindings.address(*item.flag, sizeof(std::int64_t))));
      }
      continue;
    }
    bindings.bind(item.segment);
    for (const Launch& launch : bindings.segment(item.segment).launches) {
      if (!launch.is_plain()) {
        return false;
      }
      if (launch.kind != Launch::Kind::nothing) {
        next(item.kind) = launch;
      }
    }
  }
  return std::ranges::all_of(flow.asserts, [&](ExprId condition) { return bindings.values().holds(condition); });
}

device::Graph* FlowGraphs::build(Environment& environment, bool may_wait) {
  Counters& counters = environment.counters;
  Charge charge(counters.charged_bytes, counters.graph_bytes);
  if (!ordered_.empty() || entries_.size() >= environment.options.max_graphs ||
      !charge.raise_to(SegmentGraph::cost(count_), environment.options.max_memory)) {
    return nullptr;
  }
  std::list<Entry> made;
  Entry& entry = made.emplace_back(counters, std::move(charge));
  entry.nodes.assign(wanted_.begin(), wanted_.begin() + static_cast<std::ptrdiff_t>(count_));
  const auto build = [&entry, &environment](device::Stream /*stream*/) {
    entry.graph = environment.device.build_flow(entry.nodes);
    ++environment.counters.graph_builds;
  };
  if (!may_wait) {
    builder_.start(environment.device, build);
    ordered_ = std::move(made);
    return nullptr;
  }
  build(nullptr);
  entries_.splice(entries_.end(), made);
  return entry.graph.get();
}

device::Graph* FlowGraphs::prepare(const Flow& flow, Bindings& bindings, Environment& environment, bool may_wait) {
  if (const GraphBuilder::State state = builder_.poll(); state == GraphBuilder::State::built) {
    entries_.splice(entries_.end(), ordered_);
  } else if (state == GraphBuilder::State::failed) {
    ordered_.clear();
  }
  try {
    if (!bind(flow, bindings)) {
      return nullptr;
    }
  } catch (const Error&) {
    return nullptr;
  }
  const auto alike = [](const FlowNode& a, const FlowNode& b) {
    return a.kind == b.kind && a.launch.is_like(b.launch);
  };
  const auto entry = std::ranges::find_if(entries_, [&](const Entry& each) {
    return std::ranges::equal(each.nodes, std::span(wanted_).first(count_), alike);
  });
  if (entry == entries_.end()) {
    return build(environment, may_wait);
  }
  std::int64_t patched = 0;
  for (std::size_t node = 0; node < count_; ++node) {
    if (Launch& held = entry->nodes[node].launch; held != wanted_[node].launch) {
      entry->graph->update(node, held, wanted_[node].launch);
      held = wanted_[node].launch;
      ++patched;
    }
  }
  ++(patched != 0 ? environment.counters.graph_patches : environment.counters.graph_replays);
  environment.counters.patched_nodes += patched;
  return entry->graph.get();
}

} // namespace ingot::run

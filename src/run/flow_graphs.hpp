#pragma once

#include <list>
#include <memory>

#include "run/bindings.hpp"
#include "run/charge.hpp"
#include "run/graph_builder.hpp"

namespace ingot::run {

/// The graphs of one flow in one context: one for each size class, which the host patches.
class FlowGraphs {
public:
  /// Binds all of the flow's steps, and gives a graph that is ready to run them. Null leaves the flow to the host: a
  /// graph can't hold it, or some step can't run at these sizes, which is a fault only if the call gets there; or
  /// its graph is still to be built, and the call may not wait.
  device::Graph* prepare(const Flow& flow, Bindings& bindings, Environment& environment, bool may_wait);

private:
  struct Entry {
    Entry(Counters& counters, Charge charge) : counters(counters), charge(std::move(charge)) { ++counters.graphs; }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { --counters.graphs; }

    Counters& counters;
    Charge charge;
    std::vector<device::FlowNode> nodes;
    std::unique_ptr<device::Graph> graph;
  };

  /// Fills `wanted_`.
  bool bind(const Flow& flow, Bindings& bindings);
  device::Graph* build(Environment& environment, bool may_wait);

  std::vector<device::FlowNode> wanted_; ///< only the first `count_` are in use; the rest keep their memory
  std::size_t count_ = 0;
  std::list<Entry> entries_;
  std::list<Entry> ordered_; ///< one at most
  GraphBuilder builder_;     ///< after `ordered_`, which its thread uses
};

} // namespace ingot::run

#pragma once

#include <list>
#include <memory>

#include "run/bindings.hpp"
#include "run/charge.hpp"

namespace ingot::run {

/// The graphs of one flow in one context: one for each size class, which the host patches.
class FlowGraphs {
public:
  /// Binds all of the flow's steps, and gives a graph that is ready to run them. Null leaves the flow to the host: a
  /// graph can't hold it, or some step can't run at these sizes, which is a fault only if the call gets there.
  device::Graph* prepare(const Flow& flow, Bindings& bindings, Environment& environment);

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
  device::Graph* build(Environment& environment);

  std::vector<device::FlowNode> wanted_; ///< only the first `count_` are in use; the rest keep their memory
  std::size_t count_ = 0;
  std::list<Entry> entries_;
};

} // namespace ingot::run

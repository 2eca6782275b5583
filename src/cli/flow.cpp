#include "cli/flow.hpp"

#include <algorithm>
#include <map>

#include "schedule/schedule.hpp"

namespace ingot::cli {
namespace {

/// The nodes that whatever comes next must wait for.
using Front = std::vector<std::size_t>;

class Builder {
public:
  explicit Builder(const Variant& variant) : schedule_(schedule::make_schedule(variant, false)) {}

  Flow build() && {
    add(schedule_.phases, {});
    return std::move(flow_);
  }

private:
  Front node(const Step* step, Front parents, const char* label = "") {
    flow_.nodes.push_back({step, std::move(parents), {}, label});
    return {flow_.nodes.size() - 1};
  }

  Front add(const schedule::Segment& segment, Front front) {
    if (front.size() > 1) {
      front = node(nullptr, front);
    }
    const std::size_t first = flow_.nodes.size();
    Front last;
    for (std::uint32_t i = 0; i < segment.steps.size(); ++i) {
      Front parents;
      for (const std::uint32_t parent : segment.dag->parents(i)) {
        std::erase(last, parents.emplace_back(first + parent));
      }
      last.push_back(node(segment.steps[i], parents.empty() ? front : parents)[0]);
    }
    return last;
  }

  Front add_control(const schedule::Phase& phase, const Front& before) {
    if (std::holds_alternative<LoopStep>(phase.control->action)) {
      const Front head = node(phase.control, before);
      Front last = add(phase.second, node(nullptr, add(phase.first, head), "body"));
      flow_.nodes[head[0]].repeats = last;
      return last;
    }
    Front front = node(phase.control, before);
    if (std::holds_alternative<BranchStep>(phase.control->action)) {
      const Front then = add(phase.first, node(nullptr, front, "then"));
      front = add(phase.second, node(nullptr, front, "else"));
      front.insert(front.begin(), then.begin(), then.end());
    }
    return front;
  }

  /// A collective follows the last one on its communicator, and nothing else waits for it until it finishes.
  void add_collective(const schedule::Phase::Work& work, Front& front) {
    if (work.role == schedule::Phase::Work::Role::finish) {
      const Front& parents = flow_.nodes[started_.at(work.host)].parents;
      std::erase_if(front, [&](std::size_t other) { return std::ranges::count(parents, other) != 0; });
      front.push_back(started_.at(work.host));
      std::erase_if(running_, [&](const auto& last) { return last.second == front.back(); });
      return;
    }
    Front parents = front;
    const std::uint32_t communicator = std::get<CollectiveStep>(work.host->action).communicator;
    if (const auto last = running_.find(communicator); last != running_.end()) {
      parents.push_back(last->second);
    }
    running_[communicator] = started_[work.host] = node(work.host, parents)[0];
  }

  Front add(const std::vector<schedule::Phase>& phases, Front front) {
    for (const schedule::Phase& phase : phases) {
      for (const schedule::Phase::Work& work : phase.work) {
        if (work.role != schedule::Phase::Work::Role::whole) {
          add_collective(work, front);
        } else {
          front = work.host != nullptr ? node(work.host, front) : add(schedule_.segments[work.segment], front);
        }
      }
      if (phase.control != nullptr) {
        front = add_control(phase, front);
      }
    }
    return front;
  }

  schedule::Schedule schedule_;
  Flow flow_;
  std::map<const Step*, std::size_t> started_;
  std::map<std::uint32_t, std::size_t> running_; ///< the last node on each communicator, until it finishes
};

} // namespace

Flow make_flow(const Variant& variant) { return Builder(variant).build(); }

std::vector<std::size_t> critical_path(const Flow& flow, const std::function<double(const Step&)>& cost) {
  std::vector<double> ends;
  const auto latest = [&](const Front& nodes) {
    return std::ranges::max(nodes, {}, [&](std::size_t node) { return ends[node]; });
  };
  std::size_t last = 0;
  for (const Flow::Node& node : flow.nodes) {
    const double start = node.parents.empty() ? 0 : ends[latest(node.parents)];
    ends.push_back(start + (node.step != nullptr ? cost(*node.step) : 0));
    last = ends.back() > ends[last] ? ends.size() - 1 : last;
  }
  if (ends.empty()) {
    return {};
  }
  std::vector<std::size_t> path{last};
  while (!flow.nodes[path.back()].parents.empty()) {
    path.push_back(latest(flow.nodes[path.back()].parents));
  }
  std::ranges::reverse(path);
  return path;
}

} // namespace ingot::cli

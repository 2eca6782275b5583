#include "run/flow.hpp"

#include <algorithm>

#include "plan/verify.hpp"

namespace ingot::run {
namespace {

using schedule::Phase;
using Phases = std::span<const Phase>;

template <class Action> const Action* control_of(const Phase& phase) {
  return phase.control != nullptr ? std::get_if<Action>(&phase.control->action) : nullptr;
}

class FlowFinder {
public:
  explicit FlowFinder(const Variant& variant) : variant_(variant), shared_(shared_symbols(variant)) {}

  void find(Phases phases, Flows& found) const {
    for (; !phases.empty(); phases = phases.subspan(1)) {
      const Phase& phase = phases.front();
      if (Flow flow; add_branch(phases, flow) || add_loop(phase, flow)) {
        found.emplace(phase.control, std::move(flow));
      }
      find(phase.first, found);
      find(phase.second, found);
    }
  }

private:
  using Kind = device::FlowNode::Kind;

  /// The flag, if the first phase reads one for this condition and the second has no work.
  [[nodiscard]] const Operand* flag_of(Phases phases, ExprId condition) const {
    const auto* read = control_of<ReadStep>(phases[0]);
    if (read == nullptr || read->turn || read->dtype != DType::int64 || read->symbols.size() != 1 ||
        !phases[1].work.empty() || !phases[1].asserts.empty()) {
      return nullptr;
    }
    const std::uint32_t index = read->symbols[0];
    const Symbol& symbol = variant_.symbols[index];
    const Expr& test = variant_.exprs[condition];
    const Expr& tested = variant_.exprs[test.operands[0]];
    const Operand& flag = phases[0].control->operands[0];
    const bool is_flag = test.op == ExprOp::ne && tested.op == ExprOp::symbol && tested.literal == index &&
                         variant_.exprs.literal(test.operands[1]) == 0 && !shared_[index] && !symbol.min && !symbol.max;
    return is_flag && variant_.buffers[flag.buffer].kind == Buffer::Kind::temp ? &flag : nullptr;
  }

  static bool add_work(const Phase& phase, Flow& flow) {
    for (const Step* step : phase.asserts) {
      flow.asserts.push_back(std::get<AssertStep>(step->action).condition);
    }
    for (const Phase::Work& work : phase.work) {
      flow.items.push_back({Kind::launch, work.segment});
    }
    return std::ranges::none_of(phase.work, [](const Phase::Work& work) { return work.host != nullptr; });
  }

  bool add_all(Phases phases, Flow& flow) const {
    for (; !phases.empty(); phases = phases.subspan(phases[0].control != nullptr ? 2 : 1)) {
      if (!add_work(phases[0], flow) || (phases[0].control != nullptr && !add_branch(phases, flow))) {
        return false;
      }
    }
    return true;
  }

  /// That which follows the first phase's read.
  bool add_branch(Phases phases, Flow& flow) const {
    const auto* branch = phases.size() > 1 ? control_of<BranchStep>(phases[1]) : nullptr;
    const Operand* flag = branch != nullptr ? flag_of(phases, branch->condition) : nullptr;
    if (flag == nullptr) {
      return false;
    }
    flow.items.push_back({.kind = Kind::branch, .flag = flag});
    const bool first = add_all(phases[1].first, flow);
    flow.items.push_back({Kind::otherwise});
    const bool second = add_all(phases[1].second, flow);
    flow.items.push_back({Kind::end});
    return first && second;
  }

  bool add_loop(const Phase& phase, Flow& flow) const {
    const auto* loop = control_of<LoopStep>(phase);
    const Phases test = phase.first;
    const Operand* flag = loop != nullptr && test.size() > 1 ? flag_of(test.last(2), loop->condition) : nullptr;
    if (flag == nullptr) {
      return false;
    }
    flow.items.push_back({.kind = Kind::loop, .flag = flag});
    const bool whole =
        add_all(phase.second, flow) && add_all(test.first(test.size() - 2), flow) && add_work(test.last(2)[0], flow);
    flow.items.push_back({.kind = Kind::end, .flag = flag});
    return whole;
  }

  const Variant& variant_;
  std::vector<bool> shared_;
};

} // namespace

Flows find_flows(const Variant& variant, const schedule::Schedule& schedule) {
  Flows found;
  if (schedule.phases.size() > 1) {
    FlowFinder(variant).find(schedule.phases, found);
  }
  return found;
}

} // namespace ingot::run

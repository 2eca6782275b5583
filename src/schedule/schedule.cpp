#include "schedule/schedule.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "schedule/edges.hpp"

namespace ingot::schedule {
namespace {

/// Steps that may run together share no memory, so a long run of them is broken by an ordinary launch.
constexpr std::uint32_t kMaxOverlapping = 8;

/// At a new size the host makes each step's record again, in about a tenth of the time that a short kernel takes. So
/// the first eighth of a long run is queued ahead, and runs meanwhile. Gives its length, or 0.
///
/// It writes only temporaries, since a later step may still refuse the call.
std::size_t head_of(const Variant& variant) {
  constexpr std::size_t kLeast = 5;
  constexpr std::size_t kShare = 8;
  const auto is_queued = [](const Step& step) {
    return std::holds_alternative<LaunchStep>(step.action) || std::holds_alternative<FillStep>(step.action) ||
           std::holds_alternative<CopyStep>(step.action) || std::holds_alternative<AssertStep>(step.action);
  };
  const auto leaves_a_mark = [&](const Step& step) {
    return std::ranges::any_of(step.operands, [&](const Operand& operand) {
      return writes(operand.access) && variant.buffers[operand.buffer].kind != Buffer::Kind::temp;
    });
  };
  const std::size_t length = std::min(variant.steps.size(), kMaxSegmentSteps) / kShare;
  auto head = variant.steps |
              std::views::filter([](const Step& step) { return !std::holds_alternative<AssertStep>(step.action); }) |
              std::views::take(length);
  const bool varies = std::ranges::count(variant.symbols, Symbol::Source::size, &Symbol::source) != 0;
  const bool pays = varies && length >= kLeast && std::ranges::all_of(variant.steps, is_queued);
  return pays && std::ranges::none_of(head, leaves_a_mark) ? length : 0;
}

bool launches_any(const Step& step, std::span<const std::uint32_t> kernels) {
  const auto* launch = std::get_if<LaunchStep>(&step.action);
  return launch != nullptr && std::ranges::any_of(launch->alternatives, [&](const Alternative& alternative) {
           const auto* call = std::get_if<KernelLaunch>(&alternative.call);
           return call != nullptr && std::ranges::count(kernels, call->kernel) != 0;
         });
}

bool calls_library(const Step& step) {
  const auto* launch = std::get_if<LaunchStep>(&step.action);
  return launch != nullptr && std::ranges::any_of(launch->alternatives, [](const Alternative& alternative) {
           return !std::holds_alternative<KernelLaunch>(alternative.call);
         });
}

/// Whether one of the steps writes a buffer that the other touches.
bool conflict(const Step& a, const Step& b) {
  return std::ranges::any_of(a.operands, [&](const Operand& x) {
    return std::ranges::any_of(
        b.operands, [&](const Operand& y) { return x.buffer == y.buffer && (writes(x.access) || writes(y.access)); });
  });
}

class Builder {
public:
  Builder(const Variant& variant, bool gpu, std::span<const std::uint32_t> followers)
      : variant_(variant), gpu_(gpu), followers_(followers), polynomials_(to_polynomials(variant)),
        read_at_(variant.symbols.size()), head_(gpu ? head_of(variant) : 0) {}

  Schedule build() && {
    result_.slots.resize(variant_.buffers.size());
    result_.phases = split(variant_.steps);
    result_.stages = ++stage_ + 1;
    for (std::size_t i = 0; i < variant_.buffers.size(); ++i) {
      Lifetime& slot = result_.slots[i];
      if (variant_.buffers[i].kind != Buffer::Kind::temp) {
        slot = {slot.used && variant_.buffers[i].kind == Buffer::Kind::input, 0, stage_, {}, {}};
      }
    }
    for (const Expr& node : variant_.exprs.nodes()) {
      std::uint32_t stage = node.op == ExprOp::symbol ? read_at_[static_cast<std::size_t>(node.literal)] : 0;
      for (const ExprId operand : std::span(node.operands).first(static_cast<std::size_t>(arity_of(node.op)))) {
        stage = std::max(stage, result_.known_at[operand]);
      }
      result_.known_at.push_back(stage);
    }
    return std::move(result_);
  }

private:
  std::vector<Phase> split(const std::vector<Step>& steps) {
    std::vector<Phase> phases(1);
    std::vector<const Step*> open;
    for (const Step& step : steps) {
      const auto& action = step.action;
      if (std::holds_alternative<AssertStep>(action)) {
        phases.back().asserts.push_back(&step);
      } else if (std::holds_alternative<LaunchStep>(action) || std::holds_alternative<FillStep>(action) ||
                 std::holds_alternative<CopyStep>(action)) {
        finish_collectives(&step, open, phases.back());
        if (open.size() == kMaxSegmentSteps) {
          close_segment(open, phases.back());
        }
        open.push_back(&step);
      } else if (std::holds_alternative<CollectiveStep>(action)) {
        finish_collectives(&step, open, phases.back());
        close_segment(open, phases.back());
        running_.push_back(static_cast<std::uint32_t>(result_.collectives.size()));
        result_.collectives.push_back(&step);
        add_collective(running_.back(), Phase::Work::Role::start, phases.back());
      } else {
        finish_collectives(nullptr, open, phases.back());
        close_segment(open, phases.back());
        ++stage_;
        for (const Operand& operand : step.operands) {
          use(operand.buffer);
        }
        if (std::holds_alternative<HostStep>(action)) {
          phases.back().work.push_back({&step, 0});
        } else {
          add_control(step, phases.back());
          phases.emplace_back();
        }
      }
    }
    finish_collectives(nullptr, open, phases.back());
    close_segment(open, phases.back());
    return phases;
  }

  /// Ends the running collectives that `next` must wait for, or with no step all of them.
  void finish_collectives(const Step* next, std::vector<const Step*>& open, Phase& phase) {
    for (const std::uint32_t index : std::exchange(running_, {})) {
      if (next == nullptr || conflict(*next, *result_.collectives[index])) {
        close_segment(open, phase);
        add_collective(index, Phase::Work::Role::finish, phase);
      } else {
        running_.push_back(index);
      }
    }
  }

  void add_collective(std::uint32_t index, Phase::Work::Role role, Phase& phase) {
    ++stage_;
    for (const Operand& operand : result_.collectives[index]->operands) {
      use(operand.buffer);
    }
    phase.work.push_back({result_.collectives[index], index, role});
  }

  void add_control(const Step& step, Phase& phase) {
    phase.control = &step;
    phase.stage = stage_;
    if (const auto* read = std::get_if<ReadStep>(&step.action)) {
      for (const std::uint32_t symbol : read->symbols) {
        read_at_[symbol] = stage_;
      }
    } else if (const auto* branch = std::get_if<BranchStep>(&step.action)) {
      phase.first = split(branch->then_steps);
      phase.second = split(branch->else_steps);
    } else {
      const auto& loop = std::get<LoopStep>(step.action);
      const std::size_t before = uses_.size();
      phase.first = split(loop.test);
      phase.second = split(loop.body);
      ++stage_;
      for (const std::uint32_t index : std::span(uses_).subspan(before)) {
        Lifetime& slot = result_.slots[index];
        slot.last_stage = stage_;
        slot.last_nodes.clear();
        if (slot.first_stage > phase.stage) {
          slot.first_stage = phase.stage;
          slot.first_nodes.clear();
        }
      }
    }
  }

  void close_segment(std::vector<const Step*>& open, Phase& phase) {
    if (open.empty()) {
      return;
    }
    Segment segment{++stage_, std::move(open), {}, nullptr};
    open.clear();
    segment.dag = std::make_shared<const Dag>(derive_edges(segment.steps, polynomials_));
    std::uint32_t oldest = 0; // The first of the steps that may be running when this one starts.
    for (std::uint32_t node = 0; node < segment.steps.size(); ++node) {
      segment.follows.push_back(node != 0 && node - oldest < kMaxOverlapping &&
                                launches_any(*segment.steps[node], followers_));
      oldest = segment.follows.back() ? oldest : node;
      for (const Step* step : std::span(segment.steps).subspan(oldest, node + 1 - oldest)) {
        for (const Operand& operand : step->operands) {
          use_in_segment(operand.buffer, *segment.dag, node);
        }
      }
      segment.workspaces.push_back(kNoSlot);
      if (gpu_ && calls_library(*segment.steps[node])) {
        segment.workspaces.back() = static_cast<std::uint32_t>(result_.slots.size());
        result_.slots.emplace_back();
        use_in_segment(segment.workspaces.back(), *segment.dag, node);
      }
    }
    segment.head = result_.segments.empty() && head_ < segment.steps.size() ? static_cast<std::uint32_t>(head_) : 0;
    phase.work.push_back({.segment = static_cast<std::uint32_t>(result_.segments.size())});
    result_.segments.push_back(std::move(segment));
  }

  Lifetime& use(std::uint32_t index) {
    uses_.push_back(index);
    Lifetime& slot = result_.slots[index];
    if (!slot.used) {
      slot.used = true;
      slot.first_stage = stage_;
    }
    if (slot.last_stage != stage_) {
      slot.last_stage = stage_;
      slot.last_nodes.clear();
    }
    return slot;
  }

  void use_in_segment(std::uint32_t index, const Dag& dag, std::uint32_t node) {
    Lifetime& slot = use(index);
    const auto leads_here = [&](std::uint32_t other) { return other == node || dag.reaches(other, node); };
    if (slot.first_stage == stage_ && std::ranges::none_of(slot.first_nodes, leads_here)) {
      slot.first_nodes.push_back(node);
    }
    std::erase_if(slot.last_nodes, leads_here);
    slot.last_nodes.push_back(node);
  }

  const Variant& variant_;
  bool gpu_;
  std::span<const std::uint32_t> followers_;
  std::vector<std::uint32_t> uses_; ///< the slot of each use so far, so that a loop need not search for its own
  std::vector<Polynomial> polynomials_;
  std::vector<std::uint32_t> read_at_;
  std::size_t head_;
  std::vector<std::uint32_t> running_; ///< collectives that have started and not finished
  std::uint32_t stage_ = 0;
  Schedule result_;
};

} // namespace

Schedule make_schedule(const Variant& variant, bool gpu, std::span<const std::uint32_t> followers) {
  return Builder(variant, gpu, followers).build();
}

} // namespace ingot::schedule

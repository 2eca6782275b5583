#include <algorithm>
#include <bitset>

#include "base/error.hpp"
#include "schedule/layout.hpp"

namespace ingot::schedule {
namespace {

using NodeSet = std::bitset<kMaxSegmentSteps>;

struct Use {
  std::size_t time;    ///< counts barriers; all of an outermost loop is one time
  const NodeSet* past; ///< in a segment outside any loop, the nodes that are done when this one starts
  std::size_t node;
};

class Verifier {
public:
  Verifier(const Variant& variant, const Schedule& schedule, const Layout& layout)
      : schedule_(schedule), layout_(layout), uses_(layout.offsets.size()), pasts_(schedule.segments.size()) {
    walk(schedule.phases, false);
    for (std::size_t slot = 0; slot < variant.buffers.size(); ++slot) {
      const Buffer::Kind kind = variant.buffers[slot].kind;
      if (kind == Buffer::Kind::input && !uses_[slot].empty()) {
        uses_[slot] = {{0, nullptr, 0}, {time_ + 1, nullptr, 0}};
      } else if (kind != Buffer::Kind::temp) {
        uses_[slot].clear();
      }
    }
  }

  void verify() const {
    std::vector<std::size_t> slots;
    for (std::size_t slot = 0; slot < uses_.size(); ++slot) {
      if (!uses_[slot].empty()) {
        slots.push_back(slot);
      }
    }
    // Uses are in order of time, so a slot is compared only with those that last until its first use.
    const auto begins = [&](std::size_t slot) { return uses_[slot].front().time; };
    std::ranges::stable_sort(slots, {}, begins);
    std::vector<std::size_t> alive;
    for (const std::size_t a : slots) {
      if (layout_.offsets[a] < 0 || layout_.offsets[a] % kSlotAlignment != 0 || end_of(a) > layout_.bytes) {
        fail(Fault::internal, "memory plan: slot ", a, " is misaligned or outside the arena");
      }
      if (!alive.empty() && begins(alive.back()) < begins(a)) {
        std::erase_if(alive, [&](std::size_t b) { return uses_[b].back().time < begins(a); });
      }
      for (const std::size_t b : alive) {
        const bool shared = std::max(layout_.offsets[a], layout_.offsets[b]) < std::min(end_of(a), end_of(b));
        if (shared && !all_before(b, a) && !all_before(a, b)) {
          fail(Fault::internal, "memory plan: slots ", b, " and ", a, " overlap and may be in use at once");
        }
      }
      alive.push_back(a);
    }
  }

private:
  [[nodiscard]] std::int64_t end_of(std::size_t slot) const { return layout_.offsets[slot] + layout_.capacities[slot]; }

  [[nodiscard]] bool all_before(std::size_t a, std::size_t b) const {
    return std::ranges::all_of(uses_[a], [&](const Use& x) {
      return std::ranges::all_of(uses_[b], [&](const Use& y) {
        return x.time < y.time || (x.time == y.time && y.past != nullptr && y.past->test(x.node));
      });
    });
  }

  void record(const Step& step, const Use& use) {
    for (const Operand& operand : step.operands) {
      uses_[operand.buffer].push_back(use);
    }
  }

  void walk(const std::vector<Phase>& phases, bool in_loop) {
    const std::size_t tick = in_loop ? 0 : 1;
    for (const Phase& phase : phases) {
      for (const Phase::Work& work : phase.work) {
        time_ += tick;
        if (work.host != nullptr) {
          record(*work.host, {time_, nullptr, 0});
        } else {
          walk_segment(work.segment, in_loop);
        }
      }
      if (phase.control != nullptr) {
        time_ += tick;
        record(*phase.control, {time_, nullptr, 0});
        const bool looping = in_loop || std::holds_alternative<LoopStep>(phase.control->action);
        walk(phase.first, looping);
        walk(phase.second, looping);
      }
    }
  }

  void walk_segment(std::size_t index, bool in_loop) {
    const Segment& segment = schedule_.segments[index];
    std::vector<NodeSet>& past = pasts_[index];
    past.resize(segment.steps.size());
    for (std::uint32_t node = 0; node < segment.steps.size(); ++node) {
      for (const std::uint32_t parent : layout_.dags[index]->parents(node)) {
        (past[node] |= past[parent]).set(parent);
      }
      const Use use{time_, in_loop ? nullptr : &past[node], node};
      record(*segment.steps[node], use);
      if (segment.workspaces[node] != kNoSlot) {
        uses_[segment.workspaces[node]].push_back(use);
      }
    }
  }

  const Schedule& schedule_;
  const Layout& layout_;
  std::vector<std::vector<Use>> uses_;
  std::vector<std::vector<NodeSet>> pasts_;
  std::size_t time_ = 0;
};

} // namespace

void verify_layout(const Variant& variant, const Schedule& schedule, const Layout& layout) {
  Verifier(variant, schedule, layout).verify();
}

} // namespace ingot::schedule

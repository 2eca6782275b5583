#include "schedule/layout.hpp"

#include <algorithm>
#include <functional>

#include "base/error.hpp"

namespace ingot::schedule {
namespace {

constexpr std::int64_t kMaxArenaBytes = std::int64_t{1} << 56;
/// A period of stages ends once this many slots have begun in it.
constexpr std::size_t kPeriodSlots = 256;

class Planner {
public:
  Planner(const Schedule& schedule, Reuse reuse) : schedule_(schedule), reuse_(reuse), dag_at_(schedule.stages) {
    for (const Segment& segment : schedule.segments) {
      dag_at_[segment.stage] = segment.dag.get();
    }
    std::vector<std::size_t> beginning(schedule.stages);
    for (const Lifetime& life : schedule.slots) {
      beginning[life.first_stage] += life.used ? 1 : 0;
    }
    std::size_t begun = kPeriodSlots;
    for (const std::size_t count : beginning) {
      if (begun >= kPeriodSlots) {
        placed_in_.emplace_back();
        begun = 0;
      }
      period_at_.push_back(placed_in_.size() - 1);
      begun += count;
    }
  }

  Layout plan(std::span<const std::int64_t> sizes) && {
    layout_.offsets.resize(sizes.size());
    layout_.capacities.resize(sizes.size());
    std::vector<std::uint32_t> order;
    for (std::uint32_t slot = 0; slot < sizes.size(); ++slot) {
      check_size(sizes[slot]);
      layout_.capacities[slot] = (sizes[slot] + kSlotAlignment - 1) / kSlotAlignment * kSlotAlignment;
      if (schedule_.slots[slot].used && sizes[slot] > 0) {
        order.push_back(slot);
      }
    }
    // Largest first, so that small slots fill the gaps that large ones leave.
    std::ranges::stable_sort(order, std::greater{}, [&](std::uint32_t slot) { return layout_.capacities[slot]; });
    for (const std::uint32_t slot : order) {
      place(slot);
    }
    for (const Segment& segment : schedule_.segments) {
      layout_.dags.push_back(reuse_ == Reuse::tight ? with_reuse_edges(segment) : segment.dag);
    }
    return std::move(layout_);
  }

private:
  static void check_size(std::int64_t bytes) {
    if (bytes > kMaxArenaBytes) {
      fail(Fault::device, "out of memory: the call's temporaries need ", bytes, " bytes or more");
    }
  }

  [[nodiscard]] std::int64_t end_of(std::uint32_t slot) const {
    return layout_.offsets[slot] + layout_.capacities[slot];
  }

  /// Whether `b` may take over the memory of `a`.
  [[nodiscard]] bool precedes(const Lifetime& a, const Lifetime& b) const {
    if (a.last_stage != b.first_stage) {
      return a.last_stage < b.first_stage;
    }
    const Dag* dag = dag_at_[a.last_stage];
    if (dag == nullptr || a.last_nodes.back() >= b.first_nodes.front()) {
      return false;
    }
    return reuse_ == Reuse::tight || std::ranges::all_of(a.last_nodes, [&](std::uint32_t from) {
             return std::ranges::all_of(b.first_nodes, [&](std::uint32_t to) { return dag->reaches(from, to); });
           });
  }

  [[nodiscard]] auto by_offset() const {
    return [this](std::uint32_t a, std::uint32_t b) { return layout_.offsets[a] < layout_.offsets[b]; };
  }

  /// By offset: placed slots, among them all that share a stage with this lifetime. Valid until the next call.
  const std::vector<std::uint32_t>& neighbours(const Lifetime& life) {
    const std::size_t first = period_at_[life.first_stage];
    const std::size_t last = period_at_[life.last_stage];
    if (last != first + 1) {
      return last == first ? placed_in_[first] : placed_;
    }
    merged_.clear();
    std::ranges::merge(placed_in_[first], placed_in_[last], std::back_inserter(merged_), by_offset());
    return merged_;
  }

  /// The start of the lowest gap that is large enough.
  std::int64_t lowest_gap(std::uint32_t slot) {
    const Lifetime& life = schedule_.slots[slot];
    std::int64_t offset = 0;
    for (const std::uint32_t other : neighbours(life)) {
      if (layout_.offsets[other] >= offset + layout_.capacities[slot]) {
        break;
      }
      const Lifetime& its = schedule_.slots[other];
      if (end_of(other) > offset && !precedes(its, life) && !precedes(life, its)) {
        offset = end_of(other);
      }
    }
    return offset;
  }

  void place(std::uint32_t slot) {
    layout_.offsets[slot] = reuse_ == Reuse::none ? layout_.bytes : lowest_gap(slot);
    layout_.bytes = std::max(layout_.bytes, end_of(slot));
    check_size(layout_.bytes);
    const auto add_to = [&](std::vector<std::uint32_t>& slots) {
      slots.insert(std::ranges::upper_bound(slots, slot, by_offset()), slot);
    };
    add_to(placed_);
    const Lifetime& life = schedule_.slots[slot];
    for (std::size_t period = period_at_[life.first_stage]; period <= period_at_[life.last_stage]; ++period) {
      add_to(placed_in_[period]);
    }
  }

  [[nodiscard]] std::shared_ptr<const Dag> with_reuse_edges(const Segment& segment) const {
    const std::vector<std::uint32_t>& present = placed_in_[period_at_[segment.stage]];
    std::vector<std::uint32_t> ending;
    std::ranges::copy_if(present, std::back_inserter(ending),
                         [&](std::uint32_t slot) { return schedule_.slots[slot].last_stage == segment.stage; });
    std::vector<std::vector<std::uint32_t>> earlier(segment.steps.size());
    for (const std::uint32_t heir : present) {
      if (schedule_.slots[heir].first_stage != segment.stage) {
        continue;
      }
      for (const std::uint32_t slot : ending) {
        const bool shared = layout_.offsets[slot] < end_of(heir) && layout_.offsets[heir] < end_of(slot);
        if (shared && precedes(schedule_.slots[slot], schedule_.slots[heir])) {
          for (const std::uint32_t to : schedule_.slots[heir].first_nodes) {
            std::ranges::copy_if(schedule_.slots[slot].last_nodes, std::back_inserter(earlier[to]),
                                 [&](std::uint32_t from) { return !segment.dag->reaches(from, to); });
          }
        }
      }
    }
    if (std::ranges::all_of(earlier, [](const auto& nodes) { return nodes.empty(); })) {
      return segment.dag;
    }
    auto dag = std::make_shared<Dag>();
    for (std::uint32_t node = 0; node < earlier.size(); ++node) {
      std::ranges::copy(segment.dag->parents(node), std::back_inserter(earlier[node]));
      dag->add_node(std::move(earlier[node]));
    }
    return dag;
  }

  const Schedule& schedule_;
  Reuse reuse_;
  std::vector<const Dag*> dag_at_;     ///< by stage
  std::vector<std::uint32_t> placed_;  ///< by offset
  std::vector<std::size_t> period_at_; ///< by stage
  /// For each period, the part of `placed_` that lives in it. Searching only these keeps a long plan's cost linear.
  std::vector<std::vector<std::uint32_t>> placed_in_;
  std::vector<std::uint32_t> merged_;
  Layout layout_;
};

} // namespace

bool Layout::holds(std::span<const std::int64_t> sizes) const {
  return std::ranges::equal(sizes, capacities, std::less_equal{});
}

Layout plan_layout(const Schedule& schedule, std::span<const std::int64_t> sizes, Reuse reuse) {
  return Planner(schedule, reuse).plan(sizes);
}

} // namespace ingot::schedule

#include "schedule/layout.hpp"

#include <algorithm>
#include <functional>

#include "base/error.hpp"

namespace ingot::schedule {
namespace {

constexpr std::int64_t kMaxArenaBytes = std::int64_t{1} << 56;

class Planner {
public:
  Planner(const Schedule& schedule, Reuse reuse) : schedule_(schedule), reuse_(reuse), dag_at_(schedule.stages) {
    for (const Segment& segment : schedule.segments) {
      dag_at_[segment.stage] = segment.dag.get();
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

  /// Takes the lowest gap that is large enough.
  void place(std::uint32_t slot) {
    const Lifetime& life = schedule_.slots[slot];
    std::int64_t offset = 0;
    for (const std::uint32_t other : placed_) {
      if (layout_.offsets[other] >= offset + layout_.capacities[slot]) {
        break;
      }
      const Lifetime& its = schedule_.slots[other];
      if (end_of(other) > offset && (reuse_ == Reuse::none || !(precedes(its, life) || precedes(life, its)))) {
        offset = end_of(other);
      }
    }
    layout_.offsets[slot] = offset;
    layout_.bytes = std::max(layout_.bytes, end_of(slot));
    check_size(layout_.bytes);
    const auto offset_of = [&](std::uint32_t other) { return layout_.offsets[other]; };
    placed_.insert(std::ranges::upper_bound(placed_, offset, {}, offset_of), slot);
  }

  [[nodiscard]] std::shared_ptr<const Dag> with_reuse_edges(const Segment& segment) const {
    std::vector<std::uint32_t> ending;
    std::ranges::copy_if(placed_, std::back_inserter(ending),
                         [&](std::uint32_t slot) { return schedule_.slots[slot].last_stage == segment.stage; });
    std::vector<std::vector<std::uint32_t>> earlier(segment.steps.size());
    for (const std::uint32_t heir : placed_) {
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
  std::vector<const Dag*> dag_at_;    ///< by stage
  std::vector<std::uint32_t> placed_; ///< by offset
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

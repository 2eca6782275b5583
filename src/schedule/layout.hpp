#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "schedule/schedule.hpp"

namespace ingot::schedule {

inline constexpr std::int64_t kSlotAlignment = 256;

enum class Reuse : std::uint8_t {
  none,     ///< no two slots share a byte
  parallel, ///< slots share memory only when the edges already order them
  tight,    ///< slots share memory whenever program order allows, and edges are added to keep that order
};

/// Where each slot lives in the arena. It serves every call whose slots are no larger than `capacities`.
struct Layout {
  std::vector<std::int64_t> offsets;
  std::vector<std::int64_t> capacities;
  std::int64_t bytes = 0;
  /// For each segment; the schedule's own object where the layout adds no edge.
  std::vector<std::shared_ptr<const Dag>> dags;

  [[nodiscard]] bool holds(std::span<const std::int64_t> sizes) const;
};

/// `sizes` has the bytes of each slot. Throws Fault::device when they are beyond any memory.
Layout plan_layout(const Schedule& schedule, std::span<const std::int64_t> sizes, Reuse reuse);

/// Throws Fault::internal when two slots that share a byte can be in use at once. It shares nothing with the planner:
/// it ignores the schedule's lifetimes, and works from the steps and the layout's edges.
void verify_layout(const Variant& variant, const Schedule& schedule, const Layout& layout);

} // namespace ingot::schedule

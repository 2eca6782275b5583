#pragma once

// What can be worked out about a variant before any size is known. Time is counted in stages: each segment, host step,
// read, branch and loop end is one, in program order, and a stage starts only when all earlier ones are done. A
// collective is two stages, its start and its finish, and runs beside those in between.

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "plan/plan.hpp"
#include "schedule/dag.hpp"

namespace ingot::schedule {

inline constexpr std::uint32_t kNoSlot = UINT32_MAX;
/// Longer runs of steps are split, which keeps the quadratic parts of scheduling small.
inline constexpr std::size_t kMaxSegmentSteps = 1024;

/// Launches, fills and copies that need nothing from the host in between.
struct Segment {
  std::uint32_t stage = 0;
  std::vector<const Step*> steps;
  std::vector<std::uint32_t> workspaces; ///< for each step, the slot of a library's scratch memory, or kNoSlot
  std::shared_ptr<const Dag> dag;
  std::vector<bool> follows; ///< for each step, whether its kernel may start beside the step before it
  std::uint32_t head = 0;    ///< so many steps may be queued before the records of any later one are made
};

/// Work whose sizes are all known when it starts, and then at most one step that decides what follows.
struct Phase {
  struct Work {
    enum class Role : std::uint8_t { whole, start, finish };
    const Step* host = nullptr; ///< a host step or a collective; null for a segment
    std::uint32_t segment = 0;  ///< or, for a collective, its index in Schedule::collectives
    Role role = Role::whole;    ///< a collective appears twice in its phase, and none is open across a host step
  };
  std::vector<const Step*> asserts;
  std::vector<Work> work;
  const Step* control = nullptr; ///< a read, a branch or a loop
  std::uint32_t stage = 0;       ///< of `control`
  std::vector<Phase> first;      ///< a branch's `then`, or a loop's `test`
  std::vector<Phase> second;     ///< a branch's `else`, or a loop's `body`
};

/// When a piece of the arena holds something. An input's slot, for when it has to be copied, spans the whole call, and
/// what a loop touches spans the whole loop.
struct Lifetime {
  bool used = false;
  std::uint32_t first_stage = 0;
  std::uint32_t last_stage = 0;
  /// Where that stage is a segment: nodes that each use in it is or follows, and nodes that each is or precedes.
  std::vector<std::uint32_t> first_nodes;
  std::vector<std::uint32_t> last_nodes;
};

/// Points into its variant, which must outlive it and stay where it is.
struct Schedule {
  std::vector<Phase> phases; ///< at least one, as in every list of phases
  std::vector<Segment> segments;
  std::vector<const Step*> collectives; ///< in program order
  /// One for each of the variant's buffers, where weights and outputs are never used; then the workspaces.
  std::vector<Lifetime> slots;
  /// For each expression, the stage of the last read that it depends on, or 0.
  std::vector<std::uint32_t> known_at;
  std::uint32_t stages = 0;
};

/// For a `gpu`, each step that has a library call among its alternatives gets a workspace, and a long run may have a
/// head. `followers` are the kernels with `pdl_follows`: what the step before one of
/// those touches stays alive until that kernel has ended too.
Schedule make_schedule(const Variant& variant, bool gpu, std::span<const std::uint32_t> followers = {});

} // namespace ingot::schedule

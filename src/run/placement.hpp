#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "run/environment.hpp"
#include "run/program.hpp"
#include "schedule/layout.hpp"

namespace ingot::run {

/// Chooses the arena's layout for a program's calls in one context. It keeps two, each sized for the largest call that
/// it has served, so addresses and edges stay as they are from size to size.
///
/// The small one has room to spare and never serialises branches. The large one, for calls whose temporaries pass a few
/// tens of megabytes, is as tight as can be: kernels of that size fill the GPU by themselves.
class Placement {
public:
  /// Grows the arena to so many bytes, or throws.
  using Reserve = std::function<void(std::int64_t)>;

  Placement(const Program& program, const Environment& environment);

  /// A layout that holds `sizes` and is in the arena. An exception leaves the layouts as they were.
  std::shared_ptr<const schedule::Layout> choose(std::span<const std::int64_t> sizes, const Reserve& reserve);

private:
  struct Choice {
    std::vector<std::int64_t> peaks; ///< the largest sizes so far
    std::shared_ptr<const schedule::Layout> layout;
  };

  [[nodiscard]] schedule::Layout plan(std::span<const std::int64_t> sizes, schedule::Reuse reuse) const;
  [[nodiscard]] std::vector<std::int64_t> with_headroom(std::vector<std::int64_t> sizes, std::int64_t eighths) const;
  [[nodiscard]] Choice plan_small(std::span<const std::int64_t> sizes) const;
  [[nodiscard]] Choice plan_large(std::vector<std::int64_t> peaks, std::int64_t eighths) const;

  const Program& program_;
  const Environment& environment_;
  std::int64_t small_bytes_;
  std::int64_t too_large_; ///< the least sum of sizes that the small layout could not take
  Choice small_;
  Choice large_;
};

} // namespace ingot::run

#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/interrupt.hpp"
#include "run/frame.hpp"

namespace ingot::run {

/// One copy of the weights that a model writes. Needs a Scope, but for its destructor.
class State {
public:
  /// Holds the state for one call, and orders that call's work behind the last one's, whatever their streams.
  class Turn {
  public:
    Turn(State& state, const device::Queue& queue)
        : lock_(lock_interruptibly(state.mutex_)), state_(state), queue_(queue) {
      state.fence_->order(queue);
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { state_.fence_->mark(queue_); }

    /// Which variants may run next; see StatePhase.
    [[nodiscard]] PhaseValues& phase() const { return state_.phase_; }

  private:
    std::unique_lock<std::timed_mutex> lock_;
    State& state_;
    device::Queue queue_;
  };

  /// Its memory has no values until reset() has set them.
  State(Environment& environment, const Manifest& manifest);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  [[nodiscard]] bool belongs_to(const Environment& environment) const { return &environment == &environment_; }
  /// While no call is in progress: the caller's graphs, which the state must outlive.
  [[nodiscard]] const device::CallerGraphs& graphs() const { return fence_->graphs(); }
  /// Has addresses only for the weights that the model writes.
  [[nodiscard]] const WeightTable& table() const { return table_; }

  /// Queues the copy of one weight's first value, if the model writes it. Needs a Turn.
  void reset(std::size_t index, const WeightTable& first_values, device::Stream stream);

private:
  Environment& environment_;
  std::timed_mutex mutex_;
  std::unique_ptr<device::Fence> fence_;
  std::vector<device::Memory> memory_;
  WeightTable table_;
  std::int64_t bytes_ = 0;
  PhaseValues phase_{};
};

} // namespace ingot::run

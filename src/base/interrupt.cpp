#include "base/interrupt.hpp"

#include <ctime>
#include <utility>

#include "base/error.hpp"

namespace ingot {
namespace {

thread_local Interruptible* innermost = nullptr;

/// It ticks every few milliseconds, and costs a fraction of a precise clock.
std::chrono::nanoseconds coarse_now() {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

} // namespace

Interruptible::Interruptible(void (*poll)()) : poll_(poll), outer_(innermost) {
  if (outer_ != nullptr && outer_->polling_) {
    fail(Fault::argument, "a handler of Ctrl-C cannot use Ingot during the call that it interrupted: "
                          "have it raise an exception or set a flag, and use the model after that");
  }
  innermost = this;
}

Interruptible::~Interruptible() { innermost = outer_; }

void check_interrupt() {
  Interruptible* scope = innermost;
  if (scope == nullptr || scope->polling_) {
    return;
  }
  const std::chrono::nanoseconds now = coarse_now();
  if (now < scope->next_ || std::exchange(scope->next_, now + kInterruptPeriod).count() == 0) {
    return;
  }
  scope->polling_ = true;
  try {
    scope->poll_();
  } catch (...) {
    scope->polling_ = false;
    scope->thrown_ = std::current_exception();
    throw;
  }
  scope->polling_ = false;
}

std::unique_lock<std::timed_mutex> lock_interruptibly(std::timed_mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  while (!lock && !lock.try_lock_until(std::chrono::system_clock::now() + kInterruptPeriod)) {
    check_interrupt();
  }
  return lock;
}

} // namespace ingot

#pragma once

// Ending long work early, as on Ctrl-C. Long work calls check_interrupt() wherever an error would be safe.

#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>

namespace ingot {

/// How long work runs before it is first asked to end, and between two such questions.
inline constexpr std::chrono::milliseconds kInterruptPeriod{100};

/// While one exists, long work on this thread calls `poll` once a period, and ends with whatever that throws.
class Interruptible {
public:
  /// Throws Fault::argument inside `poll`, since the work that it interrupted holds locks and this thread's scratch.
  explicit Interruptible(void (*poll)());
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

  /// Throws what `poll` threw, if anything, for a caller that got only a status from the C API.
  void rethrow() const {
    if (thrown_) {
      std::rethrow_exception(thrown_);
    }
  }

private:
  friend void check_interrupt();

  void (*poll_)();
  Interruptible* outer_;
  std::chrono::nanoseconds next_{}; ///< zero until the first check, so that most calls never read the clock
  bool polling_ = false;
  std::exception_ptr thrown_;
};

/// Takes a few nanoseconds, unless a poll is due.
void check_interrupt();

// The waits use the system's clock, since some versions of ThreadSanitizer do not follow the others.

/// Locks the mutex, with checks while it waits.
std::unique_lock<std::timed_mutex> lock_interruptibly(std::timed_mutex& mutex);

/// `changed.wait(lock, holds)`, with checks. The lock is free during a check, and stays free if that throws.
template <class Condition>
void wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Condition holds) {
  while (!holds()) {
    if (changed.wait_until(lock, std::chrono::system_clock::now() + kInterruptPeriod, holds)) {
      return;
    }
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
}

} // namespace ingot

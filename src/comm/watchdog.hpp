#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace ingot::comm {

/// A thread that looks in on work that may never end. It needs no help from the thread that waits, which may be stuck
/// inside the driver, and arming it costs only a store.
class Watchdog {
public:
  /// While it is armed, `look` is called several times a second, and told whether the time is up. It must not throw.
  Watchdog(std::chrono::duration<double> timeout, std::function<void(bool)> look)
      : timeout_(std::chrono::duration_cast<Clock::duration>(timeout)), look_(std::move(look)),
        thread_([this] { run(); }) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  /// Starts the time again.
  void arm() { deadline_ = Clock::now() + timeout_; }
  void disarm() { deadline_ = kNever; }

private:
  using Clock = std::chrono::steady_clock;
  static constexpr Clock::time_point kNever = Clock::time_point::max();
  static constexpr std::chrono::milliseconds kPeriod{100};

  void run() {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kPeriod, [&] { return stopping_; })) {
      if (const Clock::time_point deadline = deadline_; deadline != kNever) {
        look_(Clock::now() > deadline);
      }
    }
  }

  Clock::duration timeout_;
  std::function<void(bool)> look_;
  std::atomic<Clock::time_point> deadline_ = kNever;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  std::thread thread_;
};

} // namespace ingot::comm

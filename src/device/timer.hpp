#pragma once

#include <chrono>
#include <vector>

#include "device/launch.hpp"

namespace ingot::device {

/// Notes when a stream reaches given points. For one thread. The base class is right for a device whose calls block.
class Timer {
public:
  Timer() = default;
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  virtual ~Timer() = default;

  /// Keeps what is queued from now on waiting, so that it runs with no gaps however slowly the host queues it. It waits
  /// until release(), but never for long.
  virtual void hold(Stream /*stream*/) {}
  virtual void release() noexcept {}

  virtual void start(Stream /*stream*/) { start_ = std::chrono::steady_clock::now(); }
  virtual void stop(Stream /*stream*/) {
    const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start_;
    times_.push_back(elapsed.count());
  }
  /// Waits for the device, and gives the microseconds from each start() to its stop() since the last take().
  virtual std::vector<double> take() { return std::exchange(times_, {}); }

private:
  std::chrono::steady_clock::time_point start_;
  std::vector<double> times_;
};

} // namespace ingot::device

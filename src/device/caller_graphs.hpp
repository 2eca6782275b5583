#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace ingot::device {

class Device;
struct Queue;

/// The graphs that a caller has captured and that use something of ours. One counts as alive until it has been
/// destroyed with all its executables, and their replays have ended.
class CallerGraphs {
public:
  /// Adds the graph that the queue is being captured into, if there is one. Needs a Scope.
  void watch(Device& device, const Queue& queue);
  void add(const CallerGraphs& others);
  [[nodiscard]] bool alive() const;

  /// Runs `release` at once if none is alive. Otherwise a thread runs it when the last has gone, unless the process
  /// has begun to exit by then.
  void after_last(std::function<void()> release) const noexcept;

private:
  std::vector<std::weak_ptr<void>> graphs_;
  std::uint64_t last_capture_ = 0;
};

} // namespace ingot::device

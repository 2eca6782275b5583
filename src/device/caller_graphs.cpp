#include "device/caller_graphs.hpp"

#include <algorithm>
#include <thread>

#include "base/exit.hpp"
#include "device/device.hpp"

namespace ingot::device {
namespace {

// The driver reports a graph's end on a thread that may make no driver call, so another one looks.
constexpr std::chrono::milliseconds kGraphPoll{50};

} // namespace

void CallerGraphs::watch(Device& device, const Queue& queue) {
  if (queue.capture != 0 && queue.capture != last_capture_) {
    std::erase_if(graphs_, [](const auto& graph) { return graph.expired(); });
    graphs_.push_back(device.watch_capture(queue.stream));
    last_capture_ = queue.capture;
  }
}

void CallerGraphs::add(const CallerGraphs& others) {
  graphs_.insert(graphs_.end(), others.graphs_.begin(), others.graphs_.end());
}

bool CallerGraphs::alive() const {
  return std::ranges::any_of(graphs_, [](const auto& graph) { return !graph.expired(); });
}

void CallerGraphs::after_last(std::function<void()> release) const noexcept {
  if (!alive()) {
    release();
    return;
  }
  try {
    std::thread([graphs = *this, release = std::move(release), &mutex = exit_mutex()] {
      while (graphs.alive()) {
        std::this_thread::sleep_for(kGraphPoll);
      }
      const std::shared_lock lock(mutex);
      release();
    }).detach();
  } catch (...) { // NOLINT(bugprone-empty-catch): without a thread, it lasts as long as the process.
  }
}

} // namespace ingot::device

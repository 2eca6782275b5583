#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <stdexcept>

#include "batch/admission.hpp"
#include "batch/lane.hpp"

namespace ingot::batch {

struct QueueFull : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Combines the requests that threads make to one entry at the same time. Thread-safe.
///
/// It has no thread of its own: the thread of a batch's oldest request runs it. So a lone request is never handed over.
class Batcher {
public:
  /// The model must outlive it.
  Batcher(run::Model& model, std::size_t entry, const Policy& policy);

  /// Returns when the outputs are in their places. Throws the request's own error, or QueueFull.
  void call(Request& request);

  [[nodiscard]] bool combines() const { return entry_.batching.has_value(); }
  [[nodiscard]] const Counters& counters() const { return counters_; }
  [[nodiscard]] std::size_t waiting() const;

private:
  using Clock = std::chrono::steady_clock;

  struct Waiter {
    Request& request;
    Clock::time_point arrival;
    std::condition_variable woken;
    bool timing = false; ///< it is the oldest, and waits for company beside a free lane
    bool done = false;
    // For the one that leads a batch:
    Lane* lane = nullptr;
    std::optional<Group> group;
    std::vector<Waiter*> members;
  };

  /// Gives free lanes to the batches that should start now. Under the lock.
  void dispatch() noexcept;
  bool start_oldest();
  void fill(Waiter& leader, std::span<Waiter* const> candidates) const;

  const Entry& entry_;
  Policy policy_;
  Limits limits_;
  Admission admission_;
  Counters counters_;
  std::deque<Lane> lanes_;

  mutable std::mutex mutex_;
  std::vector<Lane*> free_;
  std::vector<Waiter*> queue_; ///< oldest first
};

} // namespace ingot::batch

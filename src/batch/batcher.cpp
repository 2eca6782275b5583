#include "batch/batcher.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace ingot::batch {

Batcher::Batcher(run::Model& model, std::size_t entry, const Policy& policy)
    : entry_(model.plan().entries.at(entry)), policy_(policy), limits_(entry_, policy.max_batch, policy.max_tokens),
      admission_(model, entry) {
  if (!model.plan().world.communicators.empty()) {
    fail(Fault::argument,
         "the package has collectives, so every rank would have to get the same requests in one order");
  }
  if (entry_.batching && model.stateful(entry)) {
    fail(Fault::package, "entry '", entry_.name, "' has state, so its requests can't combine");
  }
  // Two keep a GPU busy with batches. Small calls that run apart gain from overlapping more.
  const std::size_t streams = policy.streams != 0 ? policy.streams : entry_.batching ? 2 : 4;
  for (std::size_t i = 0; i < streams; ++i) {
    free_.push_back(&lanes_.emplace_back(model, entry, counters_, policy.sole_thread));
  }
}

std::size_t Batcher::waiting() const {
  const std::scoped_lock lock(mutex_);
  return queue_.size();
}

void Batcher::call(Request& request) {
  request.error = nullptr;
  admission_.admit(request);
  Waiter me{request, Clock::now()};
  std::unique_lock lock(mutex_);
  if (queue_.size() >= policy_.max_queue) {
    throw QueueFull(concat("the queue is full: ", queue_.size(), " requests are waiting"));
  }
  queue_.push_back(&me);
  dispatch();
  while (!me.done && me.lane == nullptr) {
    if (!me.timing) {
      me.woken.wait(lock);
    } else if (me.woken.wait_until(lock, me.arrival + policy_.max_delay) == std::cv_status::timeout) {
      me.timing = false;
      dispatch();
    }
  }
  if (me.lane != nullptr) {
    lock.unlock();
    me.lane->run(*me.group);
    lock.lock();
    // The next batch first, so that the device waits for as little as it can.
    free_.push_back(me.lane);
    dispatch();
    for (Waiter* member : me.members) {
      member->done = true;
      member->woken.notify_one();
    }
  }
  lock.unlock();
  if (request.error) {
    std::rethrow_exception(request.error);
  }
}

void Batcher::dispatch() noexcept {
  while (!queue_.empty() && !free_.empty()) {
    try {
      if (!start_oldest()) {
        return;
      }
    } catch (...) {
      // Out of memory. It must not stay in a queue that nothing would look at again.
      Waiter& oldest = *queue_.front();
      queue_.erase(queue_.begin());
      oldest.request.error = std::current_exception();
      oldest.done = true;
      oldest.woken.notify_one();
    }
  }
}

bool Batcher::start_oldest() {
  Waiter& leader = *queue_.front();
  const std::span others = std::span(queue_).subspan(1);
  fill(leader, others);
  const bool crowded = leader.members.size() < queue_.size();
  const Clock::time_point now = Clock::now();
  const bool idle = free_.size() == lanes_.size();
  if (!idle && !crowded && !leader.group->full(limits_) && now < leader.arrival + policy_.max_delay) {
    if (!std::exchange(leader.timing, true)) {
      leader.woken.notify_one();
    }
    return false;
  }
  if (crowded && entry_.batching && padded_length(*entry_.batching, leader.request) != 0) {
    // Not all can come, so take those that need the least padding. The oldest always goes, and so none waits for ever.
    const auto distance = [&, own = padded_length(*entry_.batching, leader.request)](const Waiter* other) {
      return std::abs(padded_length(*entry_.batching, other->request) - own);
    };
    std::vector<Waiter*> nearest(others.begin(), others.end());
    std::ranges::stable_sort(nearest, {}, distance);
    fill(leader, nearest);
  }
  for (const Waiter* member : leader.members) {
    counters_.queued_ns += std::chrono::nanoseconds(now - member->arrival).count();
  }
  std::erase_if(queue_, [&](Waiter* waiter) { return std::ranges::count(leader.members, waiter) != 0; });
  // The last one freed, so that light traffic keeps to one lane and its graphs.
  leader.lane = free_.back();
  free_.pop_back();
  leader.woken.notify_one();
  return true;
}

void Batcher::fill(Waiter& leader, std::span<Waiter* const> candidates) const {
  Group& group = leader.group.emplace(entry_, leader.request);
  leader.members = {&leader};
  for (Waiter* candidate : candidates) {
    if (group.full(limits_)) {
      break;
    }
    if (group.add(candidate->request, limits_)) {
      leader.members.push_back(candidate);
    }
  }
}

} // namespace ingot::batch

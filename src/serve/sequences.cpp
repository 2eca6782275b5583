#include "serve/sequences.hpp"

#include "serve/refusal.hpp"

namespace ingot::serve {
namespace {

constexpr std::size_t kShortestId = 16;

} // namespace

Sequences::Turn::Turn(Sequences& sequences, const std::shared_ptr<Version>& version, const std::string& id, bool start)
    : sequences_(sequences), key_(version->package, id) {
  if (id.size() < kShortestId) {
    refuse(400, "this model has state, so expected the parameter sequence_id: a random string of at least ",
           kShortestId, " characters, such as a UUID");
  }
  std::unique_lock lock(sequences.mutex_);
  if (const auto found = sequences.all_.find(key_); found != sequences.all_.end()) {
    if (start || found->second->busy) {
      refuse(409,
             start ? "a sequence with this id has begun already" : "this sequence's last request is still running");
    }
    sequence_ = found->second;
    sequence_->busy = true;
    return;
  }
  if (!start) {
    refuse(404, "there is no sequence with this id: it has ended or expired, or had no request with sequence_start");
  }
  if (sequences.all_.size() >= sequences.settings_.max_sequences) {
    refuse(429, "all the sequences that --max-sequences allows are in use");
  }
  sequence_ = std::make_shared<Sequence>(version);
  sequences.all_.emplace(key_, sequence_);
  lock.unlock();
  try {
    sequence_->state = version->model->new_state();
  } catch (...) {
    lock.lock();
    sequences.all_.erase(key_);
    throw;
  }
}

Sequences::Turn::~Turn() {
  const std::scoped_lock lock(sequences_.mutex_);
  sequence_->busy = false;
  sequence_->used = std::chrono::steady_clock::now();
  if (!keep_) {
    sequences_.all_.erase(key_);
  }
}

void Sequences::expire() {
  const auto oldest = std::chrono::steady_clock::now() - settings_.sequence_timeout;
  All expired; // Freed outside the lock, since that waits for the device.
  const std::scoped_lock lock(mutex_);
  for (auto at = all_.begin(); at != all_.end();) {
    if (const auto own = at++; !own->second->busy && own->second->used < oldest) {
      expired.insert(all_.extract(own));
    }
  }
}

std::size_t Sequences::size() const {
  const std::scoped_lock lock(mutex_);
  return all_.size();
}

} // namespace ingot::serve

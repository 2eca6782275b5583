#pragma once

// A forked child has only the thread that forked. Any lock that another thread held stays held there for good.

#include <pthread.h>

#include <atomic>
#include <memory>
#include <mutex>

namespace ingot {

/// How many forks lie between the process that loaded this code and this one.
inline std::atomic<unsigned> fork_depth = 0;

/// For brief work on tables of the whole process. A fork waits for it, so it must not be held across a callback.
inline std::mutex process_mutex;

inline const int kForkHandlers = ::pthread_atfork([] { process_mutex.lock(); }, [] { process_mutex.unlock(); },
                                                  [] {
                                                    ++fork_depth;
                                                    process_mutex.unlock();
                                                  });

/// What `make` points to, made at the first use and never freed. Unlike a local static it takes no lock, so two threads
/// may both call `make`, and one result is dropped.
template <class Make> auto& made_once(Make make) {
  static constinit std::atomic<typename decltype(make())::pointer> instance = nullptr;
  auto* found = instance.load();
  if (found == nullptr) {
    auto made = make();
    if (instance.compare_exchange_strong(found, made.get())) {
      found = made.release();
    }
  }
  return *found;
}

} // namespace ingot

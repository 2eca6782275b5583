#include "device/cpu/tile/pool.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/interrupt.hpp"
#include "device/cpu/tile/program.hpp"

namespace ingot::tile {
namespace {

constexpr int max_threads = 1024;

/// About a matmul's longest program, after which the next launch comes. To wake a thread would take a fifth of it.
constexpr std::chrono::microseconds patience{500};

template <class Condition> void spin_until(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!holds() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
}

class Pool {
public:
  void share(int helpers, const std::function<void()>& work, const std::function<void()>& meanwhile) {
    Job job{work, helpers};
    std::unique_lock lock(mutex_);
    grow(helpers);
    jobs_.push_back(&job);
    has_jobs_ = true;
    lock.unlock();
    for (int woken = 0; woken < helpers; ++woken) {
      posted_.notify_one();
    }
    work();
    lock.lock();
    withdraw(job);
    lock.unlock();
    spin_until([&] { return job.running == 0; });
    lock.lock();
    while (!finished_.wait_until(lock, std::chrono::system_clock::now() + kInterruptPeriod,
                                 [&] { return job.running == 0; })) {
      lock.unlock();
      meanwhile();
      lock.lock();
    }
  }

private:
  struct Job {
    const std::function<void()>& work;
    int wanted;
    std::atomic<int> running = 0;
  };

  void grow(int threads) {
    try {
      for (; threads_ < threads; ++threads_) {
        std::thread([this] { serve(); }).detach();
      }
    } catch (const std::system_error&) { // NOLINT(bugprone-empty-catch): fewer threads do the same work
    }
  }

  void withdraw(Job& job) {
    std::erase(jobs_, &job);
    has_jobs_ = !jobs_.empty();
  }

  [[noreturn]] void serve() {
    while (true) {
      spin_until([&] { return has_jobs_.load(); });
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return !jobs_.empty(); });
      Job& job = *jobs_.front();
      ++job.running;
      if (--job.wanted == 0) {
        withdraw(job);
      }
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.running == 0) {
        finished_.notify_all();
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::vector<Job*> jobs_;
  std::atomic<bool> has_jobs_ = false;
  int threads_ = 0;
};

// The pool lasts as long as the process, since a launch may still be running while statics are destroyed. A forked
// child has none of its threads and may find its mutex held, so it builds another in the same place.
Pool& pool() {
  return made_once([] { return std::make_unique<Pool>(); });
}

const int kPoolAtFork = pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool; });

int usable_cores() {
#if defined(__linux__)
  if (cpu_set_t cores; sched_getaffinity(0, sizeof(cores), &cores) == 0) {
    return CPU_COUNT(&cores);
  }
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

/// A container may see every core of its host and yet be allowed the time of only a few.
int allowed_cores() {
  std::ifstream limit("/sys/fs/cgroup/cpu.max");
  int64_t quota = 0;
  int64_t period = 0;
  const bool limited = limit >> quota >> period && quota > 0 && period > 0;
  return limited ? static_cast<int>(std::min<int64_t>((quota - 1) / period + 1, max_threads)) : max_threads;
}

int read_thread_count() {
  const char* variable = std::getenv("INGOT_NUM_THREADS");
  const std::string text = variable != nullptr ? variable : "";
  if (text.empty()) {
    return std::clamp(usable_cores(), 1, allowed_cores());
  }
  int count = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1 || count > max_threads) {
    fail(Fault::device, "INGOT_NUM_THREADS: expected a number from 1 to ", max_threads, ", found \"", text, '"');
  }
  return count;
}

} // namespace

void share(int helpers, const std::function<void()>& work, const std::function<void()>& meanwhile) {
  if (helpers > 0) {
    pool().share(helpers, work, meanwhile);
  } else {
    work();
  }
}

int thread_count() {
  return made_once([] { return std::make_unique<int>(read_thread_count()); });
}

} // namespace ingot::tile

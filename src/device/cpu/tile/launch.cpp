// Runs the programs of a grid. Each thread starts on its own stretch of them, since neighbours share operands, and then
// helps with the others'. The first thread takes the stretches in order, so to wait for an earlier program is safe.
#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.hpp"
#include "base/interrupt.hpp"
#include "device/cpu/tile/executable.hpp"
#include "device/cpu/tile/pool.hpp"

namespace ingot::tile {
namespace {

// In cycles, as Executable::cost guesses them: the least work worth another thread, and the work claimed at a time.
constexpr uint64_t thread_cost = 30'000;
constexpr uint64_t claim_cost = 20'000;

constexpr uint32_t jumps_before_check = 32;
constexpr uint32_t polls_before_yield = 16;
constexpr uint32_t polls_before_help = 4096;
constexpr size_t max_extra_threads = 1024;
constexpr size_t max_stretches = 16;

/// This thread's registers. They only grow, so a warm launch allocates nothing.
std::byte* registers(size_t bytes) {
  struct alignas(register_alignment) Line {
    std::array<std::byte, register_alignment> bytes;
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) {
    lines = std::vector<Line>(bytes / sizeof(Line) + 1);
  }
  return reinterpret_cast<std::byte*>(lines.data());
}

class Launch {
public:
  Launch(const Executable& executable, std::array<int32_t, 3> grid, std::span<const Argument> arguments)
      : executable_(executable), grid_(grid), arguments_(arguments),
        programs_(static_cast<uint64_t>(grid[0]) * static_cast<uint64_t>(grid[1]) * static_cast<uint64_t>(grid[2])) {}

  void run() {
    const uint64_t cost = std::max<uint64_t>(executable_.cost, 1);
    const uint64_t threads = std::clamp<uint64_t>(programs_ / (thread_cost / cost + 1), 1, thread_count());
    claim_ = executable_.polls ? 1 : std::clamp<uint64_t>(programs_ / (4 * threads), 1, claim_cost / cost + 1);
    stretches_ = executable_.polls ? 1 : std::min<uint64_t>(threads, max_stretches);
    share(static_cast<int>(threads) - 1, [this] { work(); }, [this] { notice_interrupt(); });
    for (; extra_running_ != 0; notice_interrupt()) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    while (true) {
      std::unique_lock lock(mutex_);
      if (extra_.empty()) {
        break;
      }
      std::thread thread = std::move(extra_.back());
      extra_.pop_back();
      lock.unlock();
      thread.join();
    }
    if (error_) {
      std::rethrow_exception(error_);
    }
  }

private:
  void work() noexcept {
    Frame frame{nullptr, arguments_, {}, grid_};
    try {
      const uint64_t own = stretches_ == 1 ? 0 : arrived_++;
      for (uint64_t turn = own; turn < own + stretches_ && !failed_;) {
        const auto [first, end] = claim(turn % stretches_);
        if (first >= end) {
          ++turn;
          continue;
        }
        notice_interrupt();
        if (frame.registers == nullptr) {
          frame.registers = registers(executable_.register_bytes);
          execute(0, executable_.program_start, frame);
        }
        for (uint64_t program = first; program < end && !failed_; ++program) {
          const uint64_t row = program / grid_[0];
          frame.id = {static_cast<int32_t>(program % grid_[0]), static_cast<int32_t>(row % grid_[1]),
                      static_cast<int32_t>(row / grid_[1])};
          execute(executable_.program_start, executable_.steps.size(), frame);
          if (executable_.polls) {
            ++finished_;
          }
        }
      }
    } catch (const std::exception& error) {
      record(frame, error);
    }
  }

  std::pair<uint64_t, uint64_t> claim(uint64_t stretch) {
    const auto start = [&](uint64_t k) { return programs_ / stretches_ * k + std::min(k, programs_ % stretches_); };
    const uint64_t first = start(stretch) + claimed_[stretch].count.fetch_add(claim_);
    return {first, std::min(first + claim_, start(stretch + 1))};
  }

  void execute(size_t from, size_t to, Frame& frame) {
    const Step* const steps = executable_.steps.data();
    uint32_t jumps = 0;
    uint64_t polls = 0;
    uint64_t finished = 0;
    for (size_t at = from; at < to;) {
      const Step& step = steps[at++];
      if (step.flow == Flow::next) [[likely]] {
        step.routine(step, frame);
      } else if (step.flow == Flow::jump_unless) {
        at = *step.input<int32_t>(frame, 0) != 0 ? at : step.target;
      } else {
        if (++jumps % jumps_before_check == 0) {
          notice_interrupt();
        }
        // A loop may be waiting for the program that failed.
        at = failed_.load(std::memory_order_relaxed) ? to : step.target;
        if (step.flow == Flow::poll && ++polls % polls_before_yield == 0) {
          wait(polls, finished);
        }
      }
    }
  }

  // A GPU runs many programs at once, so a kernel may wait for a later one, as a barrier across the grid does. When no
  // program has finished for a long spell of polling, those that have not started therefore get another thread.
  void wait(uint64_t polls, uint64_t& finished_before) {
    std::this_thread::yield();
    if (polls % polls_before_help != 0 || std::exchange(finished_before, finished_) != finished_) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    if (claimed_[0].count < programs_ && extra_.size() < std::min<uint64_t>(programs_, max_extra_threads)) {
      extra_.emplace_back([this] {
        work();
        --extra_running_;
      });
      ++extra_running_;
    }
  }

  /// Only the thread that launched can be interrupted. The others end as they do after a failure.
  void notice_interrupt() noexcept {
    try {
      check_interrupt();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      failed_ = true;
      error_ = std::current_exception();
    }
  }

  void record(const Frame& frame, const std::exception& error) noexcept {
    const std::scoped_lock lock(mutex_);
    if (failed_.exchange(true)) {
      return;
    }
    try {
      fail(Fault::device, "kernel ", executable_.strings.front(), ", program (", frame.id[0], ", ", frame.id[1], ", ",
           frame.id[2], "): ", error.what());
    } catch (...) {
      error_ = std::current_exception();
    }
  }

  const Executable& executable_;
  std::array<int32_t, 3> grid_;
  std::span<const Argument> arguments_;
  uint64_t programs_;
  uint64_t claim_ = 1;
  uint64_t stretches_ = 1;
  std::atomic<bool> failed_ = false;
  std::mutex mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> extra_;
  std::atomic<int> extra_running_ = 0;
  std::atomic<uint64_t> arrived_ = 0;
  struct alignas(register_alignment) Claimed {
    std::atomic<uint64_t> count = 0;
  };
  std::array<Claimed, max_stretches> claimed_;
  std::atomic<uint64_t> finished_ = 0; ///< counted only for kernels that poll
};

} // namespace

void launch(const Executable& executable, std::array<int32_t, 3> grid, std::span<const Argument> arguments) {
  Launch(executable, grid, arguments).run();
}

} // namespace ingot::tile

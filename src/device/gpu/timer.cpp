#include "device/timer.hpp"

#include <atomic>
#include <deque>
#include <thread>

#include "device/gpu/gpu_device.hpp"

namespace ingot::device {
namespace {

using Gate = std::shared_ptr<std::atomic<bool>>;

/// The host may itself come to wait for the stream, as when a library loads a kernel.
constexpr std::chrono::milliseconds kLongestHold{50};

/// Runs on a thread of the driver's, and takes over `owned`.
void wait_at(void* owned) {
  const std::unique_ptr<Gate> gate(static_cast<Gate*>(owned));
  const auto deadline = std::chrono::steady_clock::now() + kLongestHold;
  while (!**gate && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
}

class GpuTimer final : public Timer {
public:
  explicit GpuTimer(GpuDevice& device) : device_(device), driver_(device.driver()) {}

  void hold(Stream stream) override {
    release();
    gate_ = std::make_shared<std::atomic<bool>>(false);
    auto* copy = new Gate(gate_);
    if (const cuda::Result result = driver_.launch_host(stream, wait_at, copy); result != cuda::kSuccess) {
      delete copy;
      driver_.check(result, "hold the stream");
    }
  }

  void release() noexcept override {
    if (gate_) {
      *gate_ = true;
    }
  }

  void start(Stream stream) override { record(2 * finished_, stream); }
  void stop(Stream stream) override { record((2 * finished_++) + 1, stream); }

  std::vector<double> take() override {
    release();
    std::vector<double> times(std::exchange(finished_, 0));
    for (std::size_t i = 0; i < times.size(); ++i) {
      const cuda::Handle end = events_[(2 * i) + 1].get();
      float milliseconds = 0;
      driver_.check(driver_.event_synchronize(end), "wait for a step");
      driver_.check(driver_.event_elapsed(&milliseconds, events_[2 * i].get(), end), "time a step");
      times[i] = 1000.0 * milliseconds;
    }
    return times;
  }

private:
  void record(std::size_t index, Stream stream) {
    if (index == events_.size()) {
      driver_.check(driver_.event_create(events_.emplace_back(device_, driver_.event_destroy).out(), 0),
                    "create an event");
    }
    driver_.check(driver_.event_record(events_[index].get(), stream), "record an event");
  }

  GpuDevice& device_;
  const Driver& driver_;
  Gate gate_;
  std::deque<GpuHandle> events_;
  std::size_t finished_ = 0;
};

} // namespace

std::unique_ptr<Timer> GpuDevice::make_timer() { return std::make_unique<GpuTimer>(*this); }

} // namespace ingot::device

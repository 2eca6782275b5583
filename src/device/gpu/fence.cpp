#include <optional>

#include "device/gpu/gpu_device.hpp"

namespace ingot::device {
namespace {

/// A caller may destroy its stream right after a call, so the event is recorded at once. The default stream lasts, so
/// there it is recorded only when somebody asks, and a call costs one driver call less.
class GpuFence final : public Fence {
public:
  explicit GpuFence(GpuDevice& device) : driver_(device.driver()), event_(device, driver_.event_destroy) {
    driver_.check(driver_.event_create(event_.out(), cuda::kEventDisableTiming), "create an event");
  }

  void mark(const Queue& queue) noexcept override {
    if (queue.capture != 0) {
      captured_ = true;
      return;
    }
    queue_ = queue.id;
    deferred_ = queue.id == 0;
    if (!deferred_) {
      // It fails only with a lost context, which the next operation reports.
      driver_.event_record(event_.get(), queue.stream);
    }
  }

  void order(const Queue& queue) override {
    if (queue_ && queue_ != queue.id && queue.capture == 0) {
      driver_.check(driver_.stream_wait(queue.stream, event(), 0), "order two streams");
    }
  }

  void wait() override {
    if (captured_) {
      // The caller's own graph may be running on any stream.
      driver_.check(driver_.context_synchronize(), "wait for the GPU");
    } else if (queue_) {
      driver_.check(driver_.event_synchronize(event()), "wait for an earlier call");
    }
  }

  bool passed() override { return !queue_ || driver_.event_query(event()) != cuda::kErrorNotReady; }

private:
  cuda::Handle event() {
    if (deferred_) {
      driver_.check(driver_.event_record(event_.get(), nullptr), "record an event");
      deferred_ = false;
    }
    return event_.get();
  }

  const Driver& driver_;
  GpuHandle event_;
  std::optional<std::uint64_t> queue_;
  bool deferred_ = false;
  bool captured_ = false;
};

} // namespace

std::unique_ptr<Fence> GpuDevice::make_fence() { return std::make_unique<GpuFence>(*this); }

} // namespace ingot::device

#include <optional>

#include "device/gpu/gpu_device.hpp"

namespace ingot::device {
namespace {

/// A caller may destroy its stream right after a call, so the event is recorded at once. The default stream lasts, so
/// there it is recorded only when somebody asks, and a call costs one driver call less.
class GpuFence final : public Fence {
public:
  explicit GpuFence(GpuDevice& device)
      : device_(device), driver_(device.driver()), event_(device, driver_.event_destroy) {
    driver_.check(driver_.event_create(event_.out(), cuda::kEventDisableTiming), "create an event");
  }

  void mark(const Queue& queue) noexcept override {
    if (queue.id == 0) {
      queue_ = 0;
      deferred_ = true;
    } else if (queue.capture == 0) {
      mark_exactly(queue);
    }
  }

  void mark_exactly(const Queue& queue) noexcept override {
    queue_ = queue.id;
    deferred_ = false;
    // It fails only with a lost context, which the next operation reports.
    driver_.event_record(event_.get(), queue.stream);
  }

  void order(const Queue& queue) override {
    if (queue.capture != 0) {
      watch(device_, queue);
    } else if (queue.waits && graphs().alive()) {
      device_.drain(); // The caller's own graph may be running on any stream.
    } else if (queue_ && queue_ != queue.id && recorded_or_drained()) {
      driver_.check(driver_.stream_wait(queue.stream, event_.get(), 0), "order two streams");
    }
  }

  void wait() override {
    if (queue_ && recorded_or_drained()) {
      driver_.check(driver_.event_synchronize(event_.get()), "wait for an earlier call");
    }
  }

  bool passed() override {
    return !queue_ || (recorded() && driver_.event_query(event_.get()) != cuda::kErrorNotReady);
  }

private:
  /// False while a blocking stream is being captured: any use of the default stream would then ruin that capture.
  bool recorded() {
    int status = cuda::kCaptureStatusNone;
    if (deferred_ &&
        driver_.capture_info(nullptr, &status, nullptr, nullptr, nullptr, nullptr, nullptr) == cuda::kSuccess) {
      driver_.check(driver_.event_record(event_.get(), nullptr), "record an event");
      deferred_ = false;
    }
    return !deferred_;
  }

  /// Returns whether there is an event to wait for.
  bool recorded_or_drained() {
    if (!recorded()) {
      device_.drain();
      queue_.reset();
    }
    return queue_.has_value();
  }

  GpuDevice& device_;
  const Driver& driver_;
  GpuHandle event_;
  std::optional<std::uint64_t> queue_;
  bool deferred_ = false;
};

} // namespace

std::unique_ptr<Fence> GpuDevice::make_fence() { return std::make_unique<GpuFence>(*this); }

} // namespace ingot::device

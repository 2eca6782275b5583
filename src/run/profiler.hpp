#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "device/timer.hpp"
#include "run/bindings.hpp"

namespace ingot::run {

/// One run of one step. It points into the model.
struct Sample {
  const Step* step = nullptr;
  device::Launch::Kind kind = device::Launch::Kind::nothing; ///< `nothing` for a read or a host step
  const Kernel* kernel = nullptr;
  double bytes = 0; ///< that it may read, plus those that it may write
  std::optional<double> flops;
  double microseconds = 0;
};

/// Times the steps of a model that has been given it, which then launches them one after another, with no graphs.
/// For one thread.
class Profiler {
public:
  explicit Profiler(device::Device& device);
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  /// `launch` is null for a read or a host step.
  void begin(const Step& step, const device::Launch* launch, Bindings& bindings, device::Stream stream);
  void end(device::Stream stream) { timer_->stop(stream); }
  /// Lets the device start on the launches so far.
  void flush();

  /// Waits for the device, and gives the steps that have run since the last take(), in order.
  std::vector<Sample> take();
  /// The microseconds that a step which did nothing would show.
  double empty_step(device::Stream stream);

private:
  device::Device& device_;
  std::unique_ptr<device::Timer> timer_;
  std::vector<Sample> samples_;
  std::size_t held_ = 0;
};

} // namespace ingot::run

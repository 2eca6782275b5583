#pragma once

#include "device/gpu/gpu_device.hpp"

namespace ingot::device {

/// Sets the conditions of a graph's conditional nodes from a flag. It has a module of its own, so that a model with no
/// branch or loop never waits for the driver to compile it.
class DecideKernel {
public:
  /// The kernel's parameter.
  struct Decision {
    std::uint64_t flag = 0; ///< its address
    std::uint64_t if_set = 0;
    std::uint64_t if_clear = 0; ///< a loop has only `if_set`, and gives that here too
  };
  /// Loops stop once in so many turns, so that the host can see an interrupt or a failed check.
  static constexpr unsigned kMostTurns = 256;

  explicit DecideKernel(GpuDevice& device);
  [[nodiscard]] cuda::Handle handle() const { return function_; }

private:
  GpuHandle module_;
  cuda::Handle function_ = nullptr;
};

} // namespace ingot::device

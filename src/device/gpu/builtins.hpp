#pragma once

#include "device/gpu/gpu_device.hpp"

namespace ingot::device {

/// The runtime's own kernels. Unlike the driver's memset and memcpy nodes, a kernel node can be patched to any size,
/// and one launch can copy many ranges. Each takes one array of 64-bit words, and works with any number of blocks.
class Builtins {
public:
  static constexpr std::size_t kMaxRanges = 40;
  static constexpr std::size_t kParameterWords = 3 * kMaxRanges;

  explicit Builtins(GpuDevice& device);

  /// {to, bytes, value}
  [[nodiscard]] cuda::Handle fill() const { return fill_; }
  /// {to, from, bytes} for each block along the grid's second axis
  [[nodiscard]] cuda::Handle copy() const { return copy_; }
  /// {to, from, units, unit, rank}, then {size, to, from} for each axis of a StridedCopy
  [[nodiscard]] cuda::Handle gather() const { return gather_; }

private:
  GpuHandle module_;
  cuda::Handle fill_ = nullptr;
  cuda::Handle copy_ = nullptr;
  cuda::Handle gather_ = nullptr;
};

} // namespace ingot::device

#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "device/device.hpp"

namespace ingot::library {

/// The arguments of a routine: the address of each tensor, in the plan's order, and then the workspace's.
inline constexpr std::size_t kCudnnTensors = 4;

struct CudnnTensor {
  std::array<std::int64_t, 5> sizes{}; ///< all 0 for one that is absent
  std::array<std::int64_t, 5> strides{};
  std::int64_t alignment = 0; ///< of its address: a power of two up to 16

  auto operator<=>(const CudnnTensor&) const = default;
};

/// A CudnnCall with its numbers filled in.
struct CudnnShape {
  CudnnCall::Kind kind = CudnnCall::Kind::attention;
  DType dtype = DType::float16;
  std::size_t rank = 4;
  std::array<CudnnTensor, kCudnnTensors> tensors{};
  bool causal = false;
  std::uint32_t scale = 0; ///< the bits of a float
  std::array<std::int64_t, 3> stride{};
  std::array<std::int64_t, 3> padding{};
  std::array<std::int64_t, 3> dilation{};

  auto operator<=>(const CudnnShape&) const = default;
};

/// cuDNN's way to compute this; null when the library is absent or has no engine for it. Recent answers are cached, so
/// equal shapes give the same object. The first shape of each kind may compile a kernel. Thread-safe; needs a Scope.
std::shared_ptr<const device::Routine> find_cudnn(device::Device& device, const CudnnShape& shape);

} // namespace ingot::library

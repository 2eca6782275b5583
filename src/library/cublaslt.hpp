#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "device/device.hpp"
#include "library/routines.hpp"

namespace ingot::library {

/// The matrices of a product. The arguments of its routine are their addresses, then the bias's and the workspace's.
enum MatmulArg : std::uint8_t { kA, kB, kC, kOut, kBias, kWorkspace, kMatmulArgs };

/// A MatmulCall with its numbers filled in. Without a `c`, that of `out` stands in and `beta` is 0.
struct MatmulShape {
  std::int64_t batch = 0;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::array<std::array<std::int64_t, 3>, 4> strides{}; ///< for each matrix: of batch, row and column
  std::array<std::uint32_t, 5> alignments{};            ///< of each matrix and the bias: a power of two up to 16
  DType dtype = DType::float32;
  bool tf32 = false;
  bool bias = false;
  bool relu = false;
  std::uint64_t alpha = 0; ///< this and the next: the bits of a double
  std::uint64_t beta = 0;

  auto operator<=>(const MatmulShape&) const = default;
};

/// cuBLASLt's way to compute a product that is not empty; null when the library is absent or has no algorithm for it.
/// Recent answers are cached, so equal shapes give the same object. Thread-safe; needs a Scope.
std::shared_ptr<const device::Routine> find_matmul(device::Device& device, const MatmulShape& shape);

} // namespace ingot::library

#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.hpp"

namespace ingot {

/// PyTorch's own limit.
inline constexpr std::size_t kMaxAxes = 64;

/// The bytes of a dense tensor. Nothing when a size is negative, or when they or a row-major stride would overflow.
inline std::optional<std::int64_t> dense_bytes(DType dtype, std::span<const std::int64_t> sizes) {
  std::int64_t bytes = size_of(dtype);
  for (const std::int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      return std::nullopt;
    }
  }
  return std::ranges::find(sizes, 0) == sizes.end() ? bytes : 0;
}

/// For sizes that dense_bytes() accepts.
inline std::vector<std::int64_t> dense_strides(std::span<const std::int64_t> sizes) {
  std::vector<std::int64_t> strides(sizes.size(), 1);
  for (std::size_t axis = sizes.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<std::int64_t>(sizes[axis], 1);
  }
  return strides;
}

/// Such as "[2, 3]".
inline std::string print_shape(std::span<const std::int64_t> sizes) {
  std::string text = "[";
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    text.append(i == 0 ? "" : ", ").append(std::to_string(sizes[i]));
  }
  return text + "]";
}

} // namespace ingot

#pragma once

// NumPy's .npy files, in versions 1.0, 2.0 and 3.0.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/dtype.hpp"

namespace ingot {

/// Row-major and little-endian, whatever the file was.
struct NpyArray {
  DType dtype = DType::uint8;
  std::vector<std::int64_t> sizes;
  std::vector<std::byte> bytes;
};

/// Whether the bytes start as a .npy file does.
bool is_npy(std::span<const std::byte> file);

/// Throws Fault::input for a damaged file, and for a dtype that no tensor has.
NpyArray read_npy(std::span<const std::byte> file);

} // namespace ingot

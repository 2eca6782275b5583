#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace ingot::device {

/// What an AMD code object says of one of its kernels.
struct KernelMetadata {
  std::vector<std::size_t> parameters; ///< their sizes, without those that the runtime adds
  std::int64_t wave_size = 0;
};

/// Reads the ELF file's metadata note. Throws Fault::package when it has none, or none for that kernel.
KernelMetadata read_code_object(std::span<const std::byte> binary, const std::string& kernel);

} // namespace ingot::device

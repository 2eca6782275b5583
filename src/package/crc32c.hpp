#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ingot {

/// CRC-32C (Castagnoli). To go on from earlier bytes, pass their result as `crc`.
std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t crc = 0);

/// The same, without the processor's instruction.
std::uint32_t crc32c_portable(std::span<const std::byte> bytes, std::uint32_t crc = 0);

} // namespace ingot

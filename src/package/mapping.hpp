#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace ingot {

/// Some bytes of a file, in the system's cache of it. Writes to them stay private. They follow later writes to the
/// file, and to touch them once it has been truncated raises SIGBUS.
class Mapping {
public:
  Mapping() = default;
  /// Empty where the system refuses, as some file systems do.
  Mapping(int file, std::uint64_t offset, std::uint64_t bytes);

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

private:
  struct Unmap {
    std::size_t length;
    void operator()(std::byte* pages) const;
  };
  std::unique_ptr<std::byte, Unmap> pages_;
  std::span<std::byte> bytes_;
};

} // namespace ingot

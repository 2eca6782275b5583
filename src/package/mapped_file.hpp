#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace ingot {

/// A whole file, mapped read-only. The bytes keep their address when the object moves.
class MappedFile {
public:
  /// Throws Fault::package when `path` is not a readable regular file.
  explicit MappedFile(const std::string& path);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }

  /// Takes the whole pages inside `part` out of the process's resident memory. They can still be read.
  void evict(std::span<const std::byte> part) const;

private:
  std::span<const std::byte> bytes_;
};

} // namespace ingot

#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "package/descriptor.hpp"
#include "package/mapping.hpp"

namespace ingot {

/// A regular file. Thread-safe. Every failure is Fault::package and names the file.
class InputFile {
public:
  explicit InputFile(const std::string& path);

  [[nodiscard]] const std::string& path() const { return path_; }
  /// As when it was opened.
  [[nodiscard]] std::uint64_t size() const { return static_cast<std::uint64_t>(opened_.st_size); }

  /// Reads bytes that lie below size(). Fails if the file has been written since it was opened.
  void read(std::uint64_t offset, std::span<std::byte> into) const;
  /// The first `limit` bytes, or all of a shorter file.
  [[nodiscard]] std::vector<std::byte> read_first(std::uint64_t limit = UINT64_MAX) const;
  /// As read(), for a caller who knows that the file will stay as it is.
  [[nodiscard]] Mapping map(std::uint64_t offset, std::uint64_t bytes) const;

private:
  void check_unchanged(bool ended_early) const;

  std::string path_;
  Descriptor file_;
  struct stat opened_ = {};
};

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

} // namespace ingot

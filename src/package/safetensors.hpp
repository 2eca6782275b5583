#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/dtype.hpp"
#include "package/mapped_file.hpp"

namespace ingot {

/// The limit of the safetensors format itself.
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;

/// A row-major tensor in a file. Another writer's file may leave `bytes` at any alignment.
struct StoredTensor {
  std::string name;
  DType dtype = DType::uint8;
  std::vector<std::int64_t> sizes;
  std::span<const std::byte> bytes;
};

using Metadata = std::map<std::string, std::string, std::less<>>;

/// A mapped safetensors file whose tensors are known to tile its data exactly. Immutable, so thread-safe.
class SafetensorsFile {
public:
  /// Throws Fault::package, naming the file and what is wrong with it.
  explicit SafetensorsFile(const std::string& path);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const MappedFile& file() const { return file_; }
  /// The 8 length bytes and the JSON.
  [[nodiscard]] std::span<const std::byte> header() const { return header_; }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  /// In file order: by offset, and empty tensors at one offset by name.
  [[nodiscard]] const std::vector<StoredTensor>& tensors() const { return tensors_; }
  /// Null when there is none of that name.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const;

private:
  std::string path_;
  MappedFile file_;
  std::span<const std::byte> header_;
  Metadata metadata_;
  std::vector<StoredTensor> tensors_;
  std::unordered_map<std::string_view, std::size_t> by_name_;
};

} // namespace ingot

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/dtype.hpp"
#include "package/input_file.hpp"

namespace ingot {

/// The limit of the safetensors format itself.
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
inline constexpr std::string_view kReservedPrefix = "__ingot__/";
inline constexpr std::string_view kChecksumsName = "__ingot__/checksums";

/// A row-major tensor in host memory.
struct StoredTensor {
  std::string name;
  DType dtype = DType::uint8;
  std::vector<std::int64_t> sizes;
  std::span<const std::byte> bytes;
};

/// A row-major tensor in a file.
struct FileTensor {
  std::string name;
  DType dtype = DType::uint8;
  std::vector<std::int64_t> sizes;
  const InputFile* file = nullptr;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  std::optional<std::uint32_t> checksum; ///< the CRC-32C that Ingot recorded, if it wrote the file

  /// All of it, checked.
  [[nodiscard]] std::vector<std::byte> read() const;
  /// Likewise, in place. See Mapping, which may be empty.
  [[nodiscard]] Mapping map() const;
  /// Reads it through without keeping it, and gives the CRC-32C of its bytes.
  std::uint32_t check() const; // NOLINT(*-nodiscard)
};

/// Reads a tensor from its first byte to its last. The read that reaches the end throws Fault::package if the checksum
/// does not match, so nothing may rely on the bytes before then.
class TensorReader {
public:
  /// How much to read at a time for the bytes to stay in the processor's cache.
  static constexpr std::size_t kPieceBytes = std::size_t{1} << 20U;

  explicit TensorReader(const FileTensor& tensor) : tensor_(tensor) {}

  void read(std::span<std::byte> into);
  /// The next piece, which is valid until the next call; empty at the end.
  std::span<const std::byte> next();
  [[nodiscard]] std::uint32_t checksum() const { return checksum_; }

private:
  const FileTensor& tensor_;
  std::uint64_t done_ = 0;
  std::uint32_t checksum_ = 0;
  std::vector<std::byte> piece_;
};

using Metadata = std::map<std::string, std::string, std::less<>>;

/// An open safetensors file whose tensors are known to tile its data exactly. The const functions are thread-safe, and
/// tensors keep their addresses when it moves.
class SafetensorsFile {
public:
  /// Throws Fault::package, naming the file and what is wrong with it.
  explicit SafetensorsFile(const std::string& path);

  /// Gives tensors the checksums that Ingot wrote, if it did: a package's table, or the marks of a weights file.
  void read_checksums();

  [[nodiscard]] const std::string& path() const { return file_->path(); }
  [[nodiscard]] const InputFile& file() const { return *file_; }
  /// The 8 length bytes and the JSON.
  [[nodiscard]] std::span<const std::byte> header() const { return header_; }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] bool is_package() const;
  /// In file order: by offset, and empty tensors at one offset by name.
  [[nodiscard]] const std::vector<FileTensor>& tensors() const { return tensors_; }
  /// Null when there is none of that name.
  [[nodiscard]] const FileTensor* find(std::string_view name) const;

private:
  void read_checksum_table();

  std::unique_ptr<InputFile> file_;
  std::vector<std::byte> header_;
  Metadata metadata_;
  std::vector<FileTensor> tensors_;
  std::unordered_map<std::string_view, std::size_t> by_name_;
};

/// A checksum as the manifest and a weights file's metadata spell it.
std::string mark_of(std::uint32_t checksum);

} // namespace ingot

#include "package/write.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <random>
#include <tuple>
#include <unordered_set>

#include "base/interrupt.hpp"
#include "base/json.hpp"
#include "base/shape.hpp"
#include "package/crc32c.hpp"
#include "package/descriptor.hpp"
#include "package/package.hpp"

namespace ingot {
namespace {

/// A new file beside `path`, which takes its place on commit() and is removed otherwise.
class Replacement {
public:
  explicit Replacement(const std::string& path)
      : path_(path), destination_(resolve(path)),
        temporary_(destination_.parent_path() / concat(".ingot-", ::getpid(), '-', std::random_device()(), ".tmp")),
        file_(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
    check(file_.get() >= 0);
  }
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement() { ::unlink(temporary_.c_str()); }

  void write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      check_interrupt();
      const ssize_t written = ::write(file_.get(), bytes.data(), std::min(bytes.size(), std::size_t{16} << 20U));
      check(written >= 0 || errno == EINTR);
      bytes = bytes.subspan(static_cast<std::size_t>(std::max<ssize_t>(written, 0)));
    }
  }

  /// Replaces bytes that were written before.
  void rewrite(std::size_t offset, std::span<const std::byte> bytes) {
    check(::lseek(file_.get(), static_cast<off_t>(offset), SEEK_SET) >= 0);
    write(bytes);
  }

  void commit(bool flush = true) {
    // A private file stays private. Some file systems have no modes, and some cannot flush a directory.
    if (struct stat old = {}; ::stat(destination_.c_str(), &old) == 0) {
      ::fchmod(file_.get(), old.st_mode & 0777);
    }
    check((!flush || ::fsync(file_.get()) == 0) && ::rename(temporary_.c_str(), destination_.c_str()) == 0);
    if (flush) {
      ::fsync(Descriptor(::open(destination_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)).get());
    }
  }

private:
  // A rename would replace a link or a device, where the caller means to write through it.
  static std::filesystem::path resolve(const std::string& path) {
    std::error_code error;
    std::filesystem::path resolved = std::filesystem::weakly_canonical(std::filesystem::path(".") / path, error);
    if (error) {
      fail(Fault::package, "cannot write ", path, ": ", error.message());
    }
    if (std::filesystem::exists(resolved, error) && !std::filesystem::is_regular_file(resolved, error)) {
      fail(Fault::package, "cannot write ", path, ": it is not a regular file");
    }
    return resolved;
  }

  void check(bool succeeded) const {
    if (!succeeded) {
      fail_file("write", path_);
    }
  }

  std::string path_;
  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  Descriptor file_;
};

/// For a tensor that arrange() has checked.
std::size_t bytes_of(const StoredTensor& tensor) {
  return static_cast<std::size_t>(*dense_bytes(tensor.dtype, tensor.sizes));
}

void pour(const StoredTensor& tensor, const Pieces& pieces, const Sink& sink) {
  const auto source = pieces.find(tensor.name);
  if (source == pieces.end()) {
    sink(tensor.bytes);
    return;
  }
  std::size_t total = 0;
  source->second([&](std::span<const std::byte> piece) {
    total += piece.size();
    sink(piece);
  });
  if (total != bytes_of(tensor)) {
    fail(Fault::argument, "expected ", bytes_of(tensor), " bytes of '", tensor.name, "', got ", total);
  }
}

/// Writes the tensor, and gives its checksum.
std::uint32_t write_checked(Replacement& file, const StoredTensor& tensor, const Pieces& pieces) {
  std::uint32_t checksum = 0;
  pour(tensor, pieces, [&](std::span<const std::byte> piece) {
    checksum = crc32c(piece, checksum);
    file.write(piece);
  });
  return checksum;
}

/// The format allows no padding, so tensors of whole cache lines go first, and the others by the alignment that they
/// leave, which is at least their elements'. Empty tensors go before all, in the reader's order.
void arrange(std::vector<StoredTensor>& tensors, const Pieces& pieces) {
  std::unordered_set<std::string_view> names{"__metadata__"};
  for (const StoredTensor& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      fail(Fault::argument, "the tensor name '", tensor.name, "' is taken");
    }
    const std::optional<std::int64_t> bytes = dense_bytes(tensor.dtype, tensor.sizes);
    if (tensor.sizes.size() > kMaxAxes || !bytes ||
        (bytes != std::ssize(tensor.bytes) && !pieces.contains(tensor.name))) {
      fail(Fault::argument, "'", tensor.name, "' has ", tensor.bytes.size(), " bytes, which is no ", tensor.dtype,
           " tensor of sizes ", print_shape(tensor.sizes));
    }
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    const std::size_t bytes = bytes_of(tensor);
    return std::tuple(bytes != 0, -std::countr_zero(bytes | 64U), std::string_view(tensor.name));
  });
}

std::string make_header(const std::vector<StoredTensor>& tensors, const Metadata& metadata) {
  std::string header = std::string(8, '\0') + "{";
  const auto key = [&](std::string_view name) {
    header += concat(header.back() == '{' ? "" : ",", json_quote(name), ':');
  };
  if (!metadata.empty()) {
    key("__metadata__");
    header += "{";
    for (const auto& [name, value] : metadata) {
      key(name);
      header += json_quote(value);
    }
    header += "}";
  }
  std::size_t offset = 0;
  for (const StoredTensor& tensor : tensors) {
    key(tensor.name);
    header += R"({"dtype":)" + json_quote(info_of(tensor.dtype).safetensors_name) + R"(,"shape":)" +
              print_shape(tensor.sizes) + R"(,"data_offsets":[)" + std::to_string(offset) + "," +
              std::to_string(offset + bytes_of(tensor)) + "]}";
    offset += bytes_of(tensor);
  }
  header += "}";
  header.resize((header.size() + 63) / 64 * 64, ' ');
  const std::uint64_t length = header.size() - 8;
  if (length > kMaxHeaderBytes) {
    fail(Fault::argument, "the header needs ", length, " bytes, over the limit of ", kMaxHeaderBytes);
  }
  std::memcpy(header.data(), &length, sizeof(length));
  return header;
}

} // namespace

StoredTensor blob(std::string name, std::string_view bytes) {
  return {std::move(name), DType::uint8, {std::ssize(bytes)}, std::as_bytes(std::span(bytes))};
}

void write_safetensors(const std::string& path, std::vector<StoredTensor> tensors, const Metadata& metadata,
                       const Pieces& pieces) {
  arrange(tensors, pieces);
  const std::string header = make_header(tensors, metadata);
  Replacement file(path);
  file.write(std::as_bytes(std::span(header)));
  for (const StoredTensor& tensor : tensors) {
    pour(tensor, pieces, [&](std::span<const std::byte> piece) { file.write(piece); });
  }
  file.commit();
}

Metadata write_weights(const std::string& path, std::vector<StoredTensor> tensors, const Pieces& pieces,
                       const Metadata& more) {
  arrange(tensors, pieces);
  // Hugging Face's loaders refuse metadata that names no format.
  Metadata metadata = more;
  metadata["format"] = "pt";
  for (const StoredTensor& tensor : tensors) {
    metadata[concat(kReservedPrefix, tensor.name)] = mark_of(0);
  }
  Replacement file(path);
  const std::string blank = make_header(tensors, metadata);
  file.write(std::as_bytes(std::span(blank)));
  Metadata marks;
  for (const StoredTensor& tensor : tensors) {
    marks[tensor.name] = metadata[concat(kReservedPrefix, tensor.name)] = mark_of(write_checked(file, tensor, pieces));
  }
  const std::string header = make_header(tensors, metadata);
  file.rewrite(0, std::as_bytes(std::span(header)));
  file.commit();
  return marks;
}

void copy_weights(const std::string& path, std::span<const FileTensor* const> tensors, const Metadata& more) {
  std::vector<StoredTensor> listed;
  Pieces pieces;
  for (const FileTensor* tensor : tensors) {
    listed.push_back({tensor->name, tensor->dtype, tensor->sizes, {}});
    pieces[tensor->name] = [tensor](const Sink& sink) {
      TensorReader reader(*tensor);
      for (auto piece = reader.next(); !piece.empty(); piece = reader.next()) {
        sink(piece);
      }
    };
  }
  write_weights(path, std::move(listed), pieces, more);
}

bool has_our_header(const SafetensorsFile& file) {
  std::vector<StoredTensor> tensors;
  for (const FileTensor& tensor : file.tensors()) {
    tensors.push_back({tensor.name, tensor.dtype, tensor.sizes, {}});
  }
  return make_header(tensors, file.metadata()) == as_text(file.header());
}

void write_package(const std::string& path, std::vector<StoredTensor> tensors, const Pieces& pieces, bool flush) {
  std::vector<std::uint32_t> checksums(tensors.size() + 1);
  const auto bytes = std::as_bytes(std::span(checksums));
  tensors.push_back({std::string(kChecksumsName), DType::uint8, {std::ssize(bytes)}, bytes});
  arrange(tensors, pieces);
  const std::string header = make_header(tensors, {{"format", "ingot"}, {"version", std::to_string(kFormatVersion)}});
  auto next = checksums.begin();
  *next++ = crc32c(std::as_bytes(std::span(header)));
  Replacement file(path);
  file.write(std::as_bytes(std::span(header)));
  // The checksums are filled in last, so that each weight is fetched from its device once.
  std::size_t offset = header.size();
  std::size_t checksums_offset = 0;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.name == kChecksumsName) {
      checksums_offset = offset;
      file.write(bytes);
    } else {
      *next++ = write_checked(file, tensor, pieces);
    }
    offset += bytes_of(tensor);
  }
  file.rewrite(checksums_offset, bytes);
  file.commit(flush);
}

} // namespace ingot

#include "package/safetensors.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <iomanip>
#include <tuple>

#include "base/interrupt.hpp"
#include "base/json.hpp"
#include "base/shape.hpp"
#include "package/crc32c.hpp"
#include "package/write.hpp"

namespace ingot {
namespace {

/// `start` is the file's first 9 bytes.
std::uint64_t header_bytes(std::span<const std::byte> start, std::uint64_t file_bytes) {
  std::uint64_t length = 0;
  if (file_bytes <= sizeof(length)) {
    fail(Fault::package, "the file is truncated: it has only ", file_bytes, " bytes");
  }
  std::memcpy(&length, start.data(), sizeof(length));
  if (start[sizeof(length)] != std::byte{'{'}) {
    fail(Fault::package, "this is neither a package nor a safetensors file: it has no JSON header");
  }
  if (length > kMaxHeaderBytes) {
    fail(Fault::package, "the header claims ", length, " bytes, over the limit of ", kMaxHeaderBytes);
  }
  if (length > file_bytes - sizeof(length)) {
    fail(Fault::package, "the file is truncated: its header needs ", length + sizeof(length), " bytes, but it has ",
         file_bytes);
  }
  return sizeof(length) + length;
}

/// `data` is where the header ends.
FileTensor read_tensor(std::string_view name, const Json& json, const InputFile& file, std::uint64_t data) {
  const std::optional<DType> dtype = dtype_from_safetensors(json.at("dtype").string());
  if (!dtype) {
    json.reject("the dtype ", json.at("dtype").string(), " is not supported");
  }
  const auto count = [](const Json& item) { return item.integer(0); };
  FileTensor tensor{std::string(name), *dtype, json.at("shape").map(count, 0, kMaxAxes), &file};
  const std::vector<std::int64_t> offsets = json.at("data_offsets").map(count, 2, 2);
  if (dense_bytes(*dtype, tensor.sizes) != offsets[1] - offsets[0]) {
    json.reject("the offsets ", print_shape(offsets), " do not fit a ", *dtype, " tensor of sizes ",
                print_shape(tensor.sizes));
  }
  if (static_cast<std::uint64_t>(offsets[1]) > file.size() - data) {
    fail(Fault::package, "the file is truncated: '", name, "' ends at byte ", offsets[1],
         " of the data, but there are ", file.size() - data);
  }
  tensor.offset = data + static_cast<std::uint64_t>(offsets[0]);
  tensor.bytes = static_cast<std::uint64_t>(offsets[1] - offsets[0]);
  return tensor;
}

void check_tiling(const std::vector<FileTensor>& tensors, std::uint64_t data, std::uint64_t end) {
  std::uint64_t next = data;
  for (const FileTensor& tensor : tensors) {
    if (tensor.offset != next) {
      fail(Fault::package, "'", tensor.name, "' starts at byte ", tensor.offset - data,
           " of the data, but the tensor before it ends at ", next - data);
    }
    next += tensor.bytes;
  }
  if (next != end) {
    fail(Fault::package, "there are ", end - next, " stray byte(s) after the last tensor");
  }
}

void check_checksum(const FileTensor& tensor, std::uint32_t found) {
  if (tensor.checksum.value_or(found) != found) {
    fail(Fault::package, tensor.file->path(), ": the file is damaged: the checksum of '", tensor.name,
         "' does not match the one that export wrote");
  }
}

} // namespace

std::string mark_of(std::uint32_t checksum) { return concat(std::hex, std::setfill('0'), std::setw(8), checksum); }

std::vector<std::byte> FileTensor::read() const {
  std::vector<std::byte> all(bytes);
  TensorReader(*this).read(all);
  return all;
}

Mapping FileTensor::map() const {
  Mapping mapping = file->map(offset, bytes);
  if (checksum && !mapping.bytes().empty()) {
    std::uint32_t found = 0;
    for (std::uint64_t done = 0; done < bytes; done += TensorReader::kPieceBytes) {
      check_interrupt();
      found = crc32c(mapping.bytes().subspan(done, std::min(TensorReader::kPieceBytes, bytes - done)), found);
    }
    check_checksum(*this, found);
  }
  return mapping;
}

std::uint32_t FileTensor::check() const {
  TensorReader reader(*this);
  while (!reader.next().empty()) {
  }
  return reader.checksum();
}

void TensorReader::read(std::span<std::byte> into) {
  while (!into.empty()) {
    check_interrupt();
    const std::span piece = into.first(std::min(kPieceBytes, into.size()));
    tensor_.file->read(tensor_.offset + done_, piece);
    checksum_ = crc32c(piece, checksum_);
    done_ += piece.size();
    into = into.subspan(piece.size());
  }
  if (done_ == tensor_.bytes) {
    check_checksum(tensor_, checksum_);
  }
}

std::span<const std::byte> TensorReader::next() {
  piece_.resize(std::min<std::uint64_t>(kPieceBytes, tensor_.bytes - done_));
  read(piece_);
  return piece_;
}

SafetensorsFile::SafetensorsFile(const std::string& path) : file_(std::make_unique<InputFile>(path)) {
  const auto naming_file = [&](auto read) {
    try {
      return read();
    } catch (const Error& error) {
      fail(Fault::package, path, ": ", error.what());
    }
  };
  const std::vector<std::byte> start = file_->read_first(9);
  header_ = file_->read_first(naming_file([&] { return header_bytes(start, file_->size()); }));
  naming_file([&] {
    const JsonDocument document(as_text(header_).substr(8), "header");
    for (const auto& [name, json] : document.root().members()) {
      if (name != "__metadata__") {
        tensors_.push_back(read_tensor(name, json, *file_, header_.size()));
      } else if (!json.is_null()) {
        for (const auto& [key, value] : json.members()) {
          metadata_.emplace(key, value.string());
        }
      }
    }
    std::ranges::sort(tensors_, {}, [](const FileTensor& tensor) {
      return std::tuple(tensor.offset, tensor.bytes, std::string_view(tensor.name));
    });
    check_tiling(tensors_, header_.size(), file_->size());
  });
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    by_name_.emplace(tensors_[i].name, i);
  }
}

bool SafetensorsFile::is_package() const {
  const auto format = metadata_.find("format");
  return format != metadata_.end() && format->second == "ingot";
}

void SafetensorsFile::read_checksums() {
  if (is_package()) {
    read_checksum_table();
    return;
  }
  // A program that edits a checkpoint may well keep its metadata, and the marks then describe other values.
  if (!has_our_header(*this)) {
    return;
  }
  for (FileTensor& tensor : tensors_) {
    if (const auto mark = metadata_.find(concat(kReservedPrefix, tensor.name)); mark != metadata_.end()) {
      const std::string& text = mark->second;
      std::from_chars(text.data(), text.data() + text.size(), tensor.checksum.emplace(), 16);
      if (mark_of(*tensor.checksum) != text) {
        fail(Fault::package, path(), ": the file is damaged: the checksum of '", tensor.name, "' is '", text, "'");
      }
    }
  }
}

void SafetensorsFile::read_checksum_table() {
  const FileTensor* table = find(kChecksumsName);
  if (table == nullptr) {
    fail(Fault::package, path(), ": the package is damaged: '", kChecksumsName, "' is missing");
  }
  std::vector<std::uint32_t> checksums(tensors_.size());
  if (table->bytes != std::span(checksums).size_bytes()) {
    fail(Fault::package, path(), ": the package is damaged: expected ", tensors_.size(), " checksums, got ",
         table->bytes, " bytes of them");
  }
  TensorReader(*table).read(std::as_writable_bytes(std::span(checksums)));
  // The header's checksum comes first, and the table has none of its own.
  auto next = checksums.begin();
  if (crc32c(header_) != *next++) {
    fail(Fault::package, path(), ": the package is damaged: the checksum of its header does not match");
  }
  for (FileTensor& tensor : tensors_) {
    if (&tensor != table) {
      tensor.checksum = *next++;
    }
  }
}

const FileTensor* SafetensorsFile::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &tensors_[found->second];
}

} // namespace ingot

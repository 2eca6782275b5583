#include "package/safetensors.hpp"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "base/json.hpp"
#include "base/shape.hpp"

namespace ingot {
namespace {

std::span<const std::byte> find_header(std::span<const std::byte> file) {
  std::uint64_t length = 0;
  if (file.size() <= sizeof(length)) {
    fail(Fault::package, "the file is truncated: it has only ", file.size(), " bytes");
  }
  std::memcpy(&length, file.data(), sizeof(length));
  if (file[sizeof(length)] != std::byte{'{'}) {
    fail(Fault::package, "this is neither a package nor a safetensors file: it has no JSON header");
  }
  if (length > kMaxHeaderBytes) {
    fail(Fault::package, "the header claims ", length, " bytes, over the limit of ", kMaxHeaderBytes);
  }
  if (length > file.size() - sizeof(length)) {
    fail(Fault::package, "the file is truncated: its header needs ", length + sizeof(length), " bytes, but it has ",
         file.size());
  }
  return file.first(sizeof(length) + length);
}

StoredTensor read_tensor(std::string_view name, const Json& json, std::span<const std::byte> data) {
  const std::optional<DType> dtype = dtype_from_safetensors(json.at("dtype").string());
  if (!dtype) {
    json.reject("the dtype ", json.at("dtype").string(), " is not supported");
  }
  const auto count = [](const Json& item) { return item.integer(0); };
  StoredTensor tensor{std::string(name), *dtype, json.at("shape").map(count, 0, kMaxAxes), {}};
  const std::vector<std::int64_t> offsets = json.at("data_offsets").map(count, 2, 2);
  if (dense_bytes(*dtype, tensor.sizes) != offsets[1] - offsets[0]) {
    json.reject("the offsets ", print_shape(offsets), " do not fit a ", *dtype, " tensor of sizes ",
                print_shape(tensor.sizes));
  }
  if (offsets[1] > std::ssize(data)) {
    fail(Fault::package, "the file is truncated: '", name, "' ends at byte ", offsets[1],
         " of the data, but there are ", data.size());
  }
  tensor.bytes = data.subspan(static_cast<std::size_t>(offsets[0]), static_cast<std::size_t>(offsets[1] - offsets[0]));
  return tensor;
}

void check_tiling(const std::vector<StoredTensor>& tensors, std::span<const std::byte> data) {
  const std::byte* next = data.data();
  for (const StoredTensor& tensor : tensors) {
    if (tensor.bytes.data() != next) {
      fail(Fault::package, "'", tensor.name, "' starts at byte ", tensor.bytes.data() - data.data(),
           " of the data, but the tensor before it ends at ", next - data.data());
    }
    next += tensor.bytes.size();
  }
  if (next != data.data() + data.size()) {
    fail(Fault::package, "there are ", data.data() + data.size() - next, " stray byte(s) after the last tensor");
  }
}

} // namespace

SafetensorsFile::SafetensorsFile(const std::string& path) : path_(path), file_(path) {
  try {
    header_ = find_header(file_.bytes());
    const std::span<const std::byte> data = file_.bytes().subspan(header_.size());
    const JsonDocument document({reinterpret_cast<const char*>(header_.data()) + 8, header_.size() - 8}, "header");
    for (const auto& [name, json] : document.root().members()) {
      if (name != "__metadata__") {
        tensors_.push_back(read_tensor(name, json, data));
      } else if (!json.is_null()) {
        for (const auto& [key, value] : json.members()) {
          metadata_.emplace(key, value.string());
        }
      }
    }
    std::ranges::sort(tensors_, {}, [](const StoredTensor& tensor) {
      return std::tuple(tensor.bytes.data(), tensor.bytes.size(), std::string_view(tensor.name));
    });
    check_tiling(tensors_, data);
  } catch (const Error& error) {
    fail(Fault::package, path, ": ", error.what());
  }
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    by_name_.emplace(tensors_[i].name, i);
  }
}

const StoredTensor* SafetensorsFile::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &tensors_[found->second];
}

} // namespace ingot

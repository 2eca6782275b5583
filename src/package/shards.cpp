#include "package/shards.hpp"

#include <filesystem>
#include <map>

#include "base/json.hpp"
#include "package/package.hpp"

namespace ingot {

Shards::Shards(std::span<const std::string> paths) {
  for (const std::string& path : paths) {
    if (path.ends_with(".json")) {
      add_index(path);
    } else {
      add_file(path);
    }
  }
  if (!paths.empty()) {
    path_ = paths.size() == 1 ? paths[0] : concat(paths[0], " and ", paths.size() - 1, " more");
  }
}

const SafetensorsFile& Shards::add_file(const std::string& path) {
  const SafetensorsFile& file = files_.emplace_back(path);
  for (const StoredTensor& tensor : file.tensors()) {
    if (tensor.name.starts_with(kReservedPrefix)) {
      continue;
    }
    if (const auto [place, added] = by_name_.try_emplace(tensor.name, Place{&file, &tensor}); !added) {
      fail(Fault::package, "expected one value of '", tensor.name, "', got one in ", place->second.file->path(),
           " and one in ", path);
    }
    tensors_.push_back(&tensor);
  }
  return file;
}

void Shards::add_index(const std::string& path) {
  const MappedFile index(path);
  if (index.bytes().size() > kMaxHeaderBytes) {
    fail(Fault::package, path, ": the index has ", index.bytes().size(), " bytes, over the limit of ", kMaxHeaderBytes);
  }
  const JsonDocument document({reinterpret_cast<const char*>(index.bytes().data()), index.bytes().size()}, path);
  std::map<std::string_view, const SafetensorsFile*> opened;
  for (const auto& [name, json] : document.root().at("weight_map").members()) {
    const std::string& shard = json.string();
    if (shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      json.reject("expected the name of a file in the index's folder, got '", shard, "'");
    }
    const SafetensorsFile*& file = opened[shard];
    if (file == nullptr) {
      file = &add_file(std::filesystem::path(path).replace_filename(shard));
    }
    if (file->find(name) == nullptr) {
      fail(Fault::package, path, ": it puts '", name, "' in ", shard, ", which has no such tensor");
    }
  }
}

const StoredTensor* Shards::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second.tensor;
}

std::string_view Shards::mark(const StoredTensor& tensor) const {
  const Metadata& metadata = by_name_.at(tensor.name).file->metadata();
  const auto found = metadata.find(concat(kReservedPrefix, tensor.name));
  return found == metadata.end() ? std::string_view() : found->second;
}

void Shards::evict(std::span<const std::byte> bytes) const {
  for (const SafetensorsFile& file : files_) {
    file.file().evict(bytes);
  }
}

} // namespace ingot

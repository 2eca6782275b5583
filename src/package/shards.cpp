#include "package/shards.hpp"

#include <filesystem>
#include <map>

#include "base/json.hpp"
#include "base/shape.hpp"

namespace ingot {
namespace {

/// For two tensors of one size.
bool same_values(const FileTensor& a, const FileTensor& b) {
  TensorReader first(a);
  TensorReader second(b);
  for (auto piece = first.next(); !piece.empty(); piece = first.next()) {
    if (as_text(piece) != as_text(second.next())) {
      return false;
    }
  }
  return true;
}

} // namespace

void check_fits(const FileTensor& tensor, const Weight& weight, Fault fault) {
  if (tensor.dtype != weight.dtype) {
    fail(fault, tensor.file->path(), ": weight '", tensor.name, "': expected dtype ", weight.dtype, ", got ",
         tensor.dtype);
  }
  if (tensor.sizes != weight.sizes) {
    fail(fault, tensor.file->path(), ": weight '", tensor.name, "': expected sizes ", print_shape(weight.sizes),
         ", got ", print_shape(tensor.sizes));
  }
}

std::string untied(std::string_view first, std::string_view second) {
  return concat("'", first, "' and '", second, "' are one tied weight: expected one value for both, got two. ",
                "To untie them, export the model again");
}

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
  SafetensorsFile& file = files_.emplace_back(path);
  file.read_checksums();
  const bool shared = file.metadata().contains(kSharedKey);
  for (const FileTensor& tensor : file.tensors()) {
    if (tensor.name.starts_with(kReservedPrefix)) {
      continue;
    }
    if (const auto [place, added] = by_name_.try_emplace(tensor.name, Place{&tensor, shared}); !added) {
      fail(Fault::package, "expected one value of '", tensor.name, "', got one in ", place->second.tensor->file->path(),
           " and one in ", path);
    }
    tensors_.push_back(&tensor);
  }
  return file;
}

void Shards::add_index(const std::string& path) {
  const InputFile index(path);
  if (index.size() > kMaxHeaderBytes) {
    fail(Fault::package, path, ": the index has ", index.size(), " bytes, over the limit of ", kMaxHeaderBytes);
  }
  const JsonDocument document(as_text(index.read_first()), path);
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

const FileTensor* Shards::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second.tensor;
}

const FileTensor* Shards::value_of(const Weight& weight, Fault fault) const {
  const FileTensor* value = find(weight.name);
  if (value != nullptr) {
    check_fits(*value, weight, fault);
  }
  for (const std::string& alias : weight.aliases) {
    const FileTensor* other = find(alias);
    // In a shared file, the alias may be a weight of a package that does not tie it.
    if (other == nullptr || (value != nullptr && is_shared(*value) && is_shared(*other))) {
      continue;
    }
    check_fits(*other, weight, fault);
    if (value == nullptr) {
      value = other;
    } else if (!same_values(*value, *other)) {
      fail(fault, path_, ": ", untied(value->name, other->name));
    }
  }
  return value;
}

} // namespace ingot

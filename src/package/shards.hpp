#pragma once

#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "package/safetensors.hpp"

namespace ingot {

/// The tensors of one or more mapped safetensors files, as one set of weights. Immutable, so thread-safe.
class Shards {
public:
  /// A path that ends in ".json" is an index, whose `weight_map` gives each tensor's file in the same folder. A package
  /// counts as a file of its weights. Throws Fault::package, also for a name that two files hold.
  explicit Shards(std::span<const std::string> paths);
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;
  Shards(Shards&&) = default;
  Shards& operator=(Shards&&) = default;
  ~Shards() = default;

  /// For messages: the first path, and how many more there were.
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::vector<const StoredTensor*>& tensors() const { return tensors_; }
  /// Null when there is none of that name.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const;
  /// What an export wrote beside this tensor, or empty.
  [[nodiscard]] std::string_view mark(const StoredTensor& tensor) const;
  /// See MappedFile::evict().
  void evict(std::span<const std::byte> bytes) const;

private:
  struct Place {
    const SafetensorsFile* file;
    const StoredTensor* tensor;
  };

  const SafetensorsFile& add_file(const std::string& path);
  void add_index(const std::string& path);

  std::string path_;
  std::deque<SafetensorsFile> files_;
  std::vector<const StoredTensor*> tensors_;
  std::unordered_map<std::string_view, Place> by_name_;
};

} // namespace ingot

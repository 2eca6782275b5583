#pragma once

#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "package/safetensors.hpp"
#include "plan/manifest.hpp"

namespace ingot {

/// In the metadata of a weights file that export wrote for packages with different sets of weights.
inline constexpr std::string_view kSharedKey = "ingot_shared";

/// The tensors of one or more open safetensors files, as one set of weights. Immutable, so thread-safe.
class Shards {
public:
  /// A path that ends in ".json" is an index, whose `weight_map` gives each tensor's file in the same folder. A package
  /// counts as a file of its weights. Throws Fault::package, also for a name that two files hold.
  explicit Shards(std::span<const std::string> paths);
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;
  Shards(Shards&&) noexcept = default;
  Shards& operator=(Shards&&) = default;
  ~Shards() = default;

  /// For messages: the first path, and how many more there were.
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::vector<const FileTensor*>& tensors() const { return tensors_; }
  /// Null when there is none of that name.
  [[nodiscard]] const FileTensor* find(std::string_view name) const;
  /// Whether the tensor may be there for another package.
  [[nodiscard]] bool is_shared(const FileTensor& tensor) const { return by_name_.at(tensor.name).shared; }

  /// The value of a weight, under its name or an alias, or null. Throws `fault` for another dtype or other sizes, and
  /// when two of its names have different values.
  [[nodiscard]] const FileTensor* value_of(const Weight& weight, Fault fault) const;

private:
  struct Place {
    const FileTensor* tensor;
    bool shared;
  };

  const SafetensorsFile& add_file(const std::string& path);
  void add_index(const std::string& path);

  std::string path_;
  std::deque<SafetensorsFile> files_;
  std::vector<const FileTensor*> tensors_;
  std::unordered_map<std::string_view, Place> by_name_;
};

/// Throws `fault` unless the tensor has the weight's dtype and sizes.
void check_fits(const FileTensor& tensor, const Weight& weight, Fault fault);

/// The message for two names of one weight that were given different values.
std::string untied(std::string_view first, std::string_view second);

} // namespace ingot

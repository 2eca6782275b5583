#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "package/npy.hpp"
#include "package/safetensors.hpp"

namespace ingot::cli {

/// The tensors of all the --inputs options, by name. Of two with one name, the later stands.
class InputFiles {
public:
  struct Given {
    StoredTensor tensor;
    std::string path;
  };

  /// Each source is a safetensors file, NAME=FILE for a .npy file, or a .npy file alone. That one is named by its stem,
  /// or else, when it is the only source, is the only one of `required`. Throws Fault::input.
  InputFiles(std::span<const std::string> sources, std::span<const std::string> inputs,
             std::span<const std::string> required);

  [[nodiscard]] const std::map<std::string, Given>& tensors() const { return tensors_; }

private:
  void add(const std::string& path, const std::string& name, bool name_is_given);

  std::deque<std::vector<std::byte>> bytes_;
  std::map<std::string, Given> tensors_;
};

} // namespace ingot::cli

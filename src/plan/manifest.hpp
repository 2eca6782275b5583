#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/dtype.hpp"

namespace ingot {

struct Weight {
  std::string name;
  std::vector<std::string> aliases;
  DType dtype = DType::float32;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides; ///< the dense layout on the device; the reader fills in row-major ones
  std::int64_t bytes = 0;
  bool row_major = true; ///< the layout on the device is the stored one
  bool state = false;
  bool external = false;
  bool derived = false;
  std::string mark; ///< what its export wrote beside an external weight, or empty
};

/// See docs/format.md. Names and aliases of weights are unique.
struct Manifest {
  std::vector<std::pair<std::string, std::string>> producer; ///< program and version
  std::vector<std::string> targets;
  std::vector<Weight> weights;
  std::vector<std::string> unused_weights;
  std::string weights_file; ///< a bare file name, or empty
};

} // namespace ingot

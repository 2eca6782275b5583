#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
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
  bool named = false; ///< the model's `state_dict` has it, so a file of the model's weights must
  std::string mark;   ///< what its export wrote beside an external weight, or empty
};

inline constexpr std::size_t kMaxCounts = 31;
/// What a state keeps on the host: its phase, and then its counts. See StatePhase.
using PhaseValues = std::array<std::int64_t, 1 + kMaxCounts>;

/// The state weight by which the start of a state's PhaseValues is read and set. No step refers to it.
inline constexpr std::string_view kPhaseName = "ingot.phase";

/// A weight that was computed from another before export.
struct WeightCopy {
  std::string weight; ///< a name or an alias, of an unused weight too
  std::string copy;
};

/// See docs/internals/format.md. Names and aliases of weights are unique.
struct Manifest {
  std::vector<std::pair<std::string, std::string>> producer; ///< program and version
  std::vector<std::string> targets;
  std::vector<Weight> weights;
  std::vector<std::string> unused_weights;
  std::vector<WeightCopy> copies;
  std::string weights_file; ///< a bare file name, or empty
};

} // namespace ingot

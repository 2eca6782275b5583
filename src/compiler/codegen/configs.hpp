#pragma once

#include <cstdint>
#include <vector>

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// What the choice of a block depends on, besides the sizes.
struct Geometry {
  Group::Kind kind = Group::Kind::pointwise;
  /// Rows are neighbours in memory, and columns are not.
  bool across = false;
  /// A reduction's one block of columns, or 0 if it loops over them.
  std::int64_t whole_columns = 0;
};

struct Config {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t warps;

  bool operator==(const Config&) const = default;
};

/// No side of a block is longer.
constexpr std::int64_t kLongestSide = 8192;

Geometry geometry_of(const Program& program, const Group& group);
/// For these sizes: the one to use untuned, and then the others that are worth timing. Each is right for any sizes.
std::vector<Config> configs(const Geometry& geometry, std::int64_t rows, std::int64_t columns);

} // namespace ingot::compiler

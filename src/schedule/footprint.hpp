#pragma once

#include <optional>
#include <span>
#include <vector>

#include "schedule/polynomial.hpp"

namespace ingot::schedule {

/// The bytes `offset + i0 * stride0 + i1 * stride1 + ... + [0, item)`, for each index below its axis's size.
struct Footprint {
  struct Axis {
    Polynomial size;
    Polynomial stride;
  };
  Polynomial offset;
  Polynomial item;
  std::vector<Axis> axes;
};

/// Nothing for an operand that may touch its whole buffer. `exprs` comes from to_polynomials().
std::optional<Footprint> footprint_of(const Operand& operand, std::span<const Polynomial> exprs);

/// True only when the two share no byte at any size. It sees ranges that follow one another, and columns of one matrix.
bool provably_disjoint(const Footprint& a, const Footprint& b);

} // namespace ingot::schedule

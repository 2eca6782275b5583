#pragma once

// Facts that hold for every value of the symbols and variables. False says only that no proof was found.

#include "compiler/ir/index.hpp"

namespace ingot::compiler {

bool is_non_negative(const Index& x);
/// Whether `x` is in [0, extent).
inline bool is_within(const Index& x, const Index& extent) {
  return is_non_negative(x) && is_non_negative(extent - 1 - x);
}

/// A bound that has no variable.
std::optional<Index> upper_bound(const Index& x);
std::optional<Index> lower_bound(const Index& x);

} // namespace ingot::compiler

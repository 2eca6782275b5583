#pragma once

#include <span>
#include <string>

#include "plan/plan.hpp"

namespace ingot {

/// An expression as Python would write it, such as `(batch + 63) // 64`. A very long one is cut short with "...".
std::string print_expr(const Variant& variant, ExprId id);

/// Such as `[batch, 64]`.
std::string print_sizes(const Variant& variant, std::span<const ExprId> sizes);

/// Such as `1 <= batch <= 4096`; only the name when there are no bounds.
std::string print_range(const Symbol& symbol);

/// A step's `op` in the format.
std::string_view op_name(const Step& step);

} // namespace ingot

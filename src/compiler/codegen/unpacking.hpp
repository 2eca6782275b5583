#pragma once

#include "compiler/ir/body.hpp"

namespace ingot::compiler {

/// The one part that is a scalar.
constexpr std::size_t kShiftPart = 1;

/// What the loader of a heavy op's factor returns. A matmul's template takes the last steps of unpacking a weight,
/// which it can do for two elements at once, or not round at all. So that loader returns floats before their rounding,
/// bytes before their cast, or the four parts of `(word >> shift & 15) * scale + offset`. `dtype` is that of the
/// operands.
std::vector<TermId> packed_parts(const Body& body, const Node& node, DType dtype, std::size_t factor);

} // namespace ingot::compiler

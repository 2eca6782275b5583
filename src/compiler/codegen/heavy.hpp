#pragma once

#include "compiler/codegen/kernel.hpp"
#include "compiler/ir/body.hpp"

namespace ingot::compiler {

/// Sets the kernel's `source`, `extents` and `heavy`. The source has these functions, which a template calls with its
/// variables, their masks, and the tuple of the kernel's parameters:
///
///   left, right                        the operands of a matmul or a convolution, with 0 where a mask is false
///   other                              the right operand of a second matmul
///   query, keys, values, mask, factor  those of attention
///   rescore                            in place of `factor`: what a rescored attention makes of each `score`
///   preload                            what `finish` loads that does not depend on the product
///   finish                             the epilogue. It returns the `result`, and stores that too if told to.
///                                      In a group with a distance, its `column` counts the pairs
///   rounded, finish_rounded            the epilogue in two parts, for different warps: to its first rounding, and on
///   partial, rest                      the beginning of the epilogue that a library can do, and the remainder
void generate_heavy(Kernel& kernel, const Program& program, const Group& group, const Body& body);

} // namespace ingot::compiler

#pragma once

// The part of `fold` that looks at the values of elements.

#include "compiler/ir/builder.hpp"

namespace ingot::compiler {

/// The value as an expression of the node's coordinates, if it is one and arithmetic on it cannot wrap.
std::optional<Index> as_index(const Node& node);

std::optional<Value> fold_check(const Program& program, const Node& node);
std::optional<Value> fold_elementwise(Builder& builder, const Node& node);

} // namespace ingot::compiler

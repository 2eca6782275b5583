#pragma once

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// The group with the only member of `own` as its last, if each thread then holds all that it needs of the others.
std::optional<Group> joined(const Program& program, const Group& group, const Group& own);
/// One group with the members of both, on the same condition.
std::optional<Group> united(const Program& program, const Group& first, const Group& second);

/// A matmul's group in which each thread has two columns that are so far apart, if it can be.
std::optional<Group> paired(const Program& program, const Group& group, std::int64_t distance);

} // namespace ingot::compiler

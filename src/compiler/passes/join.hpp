#pragma once

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// The group with the only member of `own` as its last, if each thread then holds all that it needs of the others.
std::optional<Group> joined(const Program& program, const Group& group, const Group& own);

} // namespace ingot::compiler

#pragma once

#include <ingot/ingot.h>

#include <vector>

#include "plan/plan.hpp"

namespace ingot::run {

/// What each of the entry's inputs is when a caller leaves it out: its parameter's default, or None.
std::vector<ingot_value> default_inputs(const Entry& entry);

} // namespace ingot::run

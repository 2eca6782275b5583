#pragma once

#include "plan/plan.hpp"

namespace ingot {

/// Throws Fault::package for a step whose bytes, view, matrix or pointer lies outside its buffer, or whose integer
/// argument does not fit its parameter. What depends on sizes is tried at the ends of their ranges and at a few values
/// between, and is refused when it is wrong at all of those that reach it: a plan that serves some sizes still loads.
void verify_ranges(const Plan& plan, const Manifest& manifest);

} // namespace ingot

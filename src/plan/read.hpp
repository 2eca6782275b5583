#pragma once

// From JSON to verified structs. Each function throws Fault::package, naming the place in the document.

#include <string_view>

#include "plan/plan.hpp"

namespace ingot {

Manifest read_manifest(std::string_view json);

/// Reads a plan and verifies it against the manifest's weights.
Plan read_plan(std::string_view json, const Manifest& manifest);

/// Reads one element of a plan's `kernels`.
Kernel read_kernel(std::string_view json);

} // namespace ingot

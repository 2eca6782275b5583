#pragma once

#include <nanobind/nanobind.h>

namespace ingot::compiler {

/// Adds the classes that describe a generated kernel.
void bind_kernel(nanobind::module_& module);

} // namespace ingot::compiler

#pragma once

#include <nanobind/nanobind.h>

namespace ingot::python {

// Each adds one file's functions and classes to ingot._core. An ingot::Error that leaves them becomes the matching
// class of ingot.errors.
void bind_plain_array(nanobind::module_& module);
void bind_runtime(nanobind::module_& module);
void bind_entry(nanobind::module_& module);
void bind_write(nanobind::module_& module);
void bind_tile(nanobind::module_& module);
void bind_gpu_kernel(nanobind::module_& module);
void bind_native_op(nanobind::module_& module);

} // namespace ingot::python

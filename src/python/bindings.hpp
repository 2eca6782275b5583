#pragma once

#include <nanobind/nanobind.h>

#include <exception>

namespace ingot::python {

// Each adds one file's functions and classes to ingot._core. An ingot::Error that leaves them becomes the matching
// class of ingot.errors.
void bind_plain_array(nanobind::module_& module);
void bind_runtime(nanobind::module_& module);
void bind_entry(nanobind::module_& module);
void bind_batcher(nanobind::module_& module);
void bind_dist(nanobind::module_& module);
void bind_lm(nanobind::module_& module);
void bind_write(nanobind::module_& module);
void bind_exprs(nanobind::module_& module);
void bind_edges(nanobind::module_& module);
void bind_tile(nanobind::module_& module);
void bind_gpu_kernel(nanobind::module_& module);
void bind_native_op(nanobind::module_& module);
void bind_native_call(nanobind::module_& module);

/// For a function that nanobind does not wrap: sets the Python exception that it would have.
void set_python_error(const std::exception_ptr& thrown) noexcept;

} // namespace ingot::python

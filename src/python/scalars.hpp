#pragma once

#include <ingot/ingot.h>
#include <nanobind/nanobind.h>

namespace ingot::python {

/// For an input that is no array: a number, or None, which an invalid handle is too. Otherwise throws Fault::input.
ingot_value scalar_value(nanobind::handle leaf, const char* name);
/// For an int, a float or a bool.
nanobind::object scalar_object(const ingot_value& value);

} // namespace ingot::python

#include "python/scalars.hpp"

#include <ingot/ingot.hpp>

#include <optional>

#include "base/error.hpp"
#include "python/arrays.hpp"

namespace ingot::python {
namespace {

std::optional<ingot_value> to_scalar(nb::handle value, const char* name) {
  if (PyBool_Check(value.ptr())) {
    return bool_value(value.is(Py_True));
  }
  if (PyLong_Check(value.ptr())) {
    int overflow = 0;
    const std::int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    if (overflow != 0) {
      fail(Fault::input, "input '", name, "': expected an integer of at most 64 bits, got a larger one");
    }
    return int_value(integer);
  }
  return PyFloat_Check(value.ptr()) ? std::optional(float_value(PyFloat_AS_DOUBLE(value.ptr()))) : std::nullopt;
}

} // namespace

ingot_value scalar_value(nb::handle leaf, const char* name) {
  if (!leaf.is_valid() || leaf.is_none()) {
    return none_value();
  }
  if (PyLong_Check(leaf.ptr()) || PyFloat_CheckExact(leaf.ptr())) {
    return *to_scalar(leaf, name);
  }
  const nb::object plain = nb::module_::import_("ingot._runtime.arrays").attr("plain_scalar")(leaf);
  if (const auto scalar = to_scalar(plain.is_none() ? leaf : nb::handle(plain), name)) {
    return *scalar;
  }
  fail(Fault::input, "input '", name, "': expected a plain array, a number or None, got ", name_of_type(leaf));
}

nb::object scalar_object(const ingot_value& value) {
  if (value.kind == INGOT_FLOAT) {
    return nb::float_(value.as.real);
  }
  return value.kind == INGOT_BOOL ? nb::object(nb::bool_(value.as.integer != 0)) : nb::int_(value.as.integer);
}

} // namespace ingot::python

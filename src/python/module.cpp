#include <ingot/ingot.hpp>

#include "base/error.hpp"
#include "base/text.hpp"
#include "python/bindings.hpp"

namespace nb = nanobind;

namespace ingot::python {
namespace {

Fault fault_of(ingot_status status) {
  switch (status) {
  case INGOT_ERROR_PACKAGE:
    return Fault::package;
  case INGOT_ERROR_INPUT:
  case INGOT_ERROR_ARGUMENT:
    return Fault::input;
  case INGOT_ERROR_DEVICE:
  case INGOT_ERROR_CHECK:
    return Fault::device;
  default:
    return Fault::internal;
  }
}

void set_error(Fault fault, const char* text) {
  const char* name = fault == Fault::package                           ? "PackageError"
                     : fault == Fault::device || fault == Fault::check ? "DeviceError"
                     : fault == Fault::internal                        ? "Error"
                                                                       : "InputError";
  const nb::object type = nb::module_::import_("ingot.errors").attr(name);
  // A message may quote a damaged file.
  PyErr_SetString(type.ptr(), plain_text(text, Newlines::keep).c_str());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_error(error.fault(), error.what());
  } catch (const Exception& error) {
    set_error(fault_of(error.status()), error.what());
  }
}

} // namespace

void set_python_error(const std::exception_ptr& thrown) noexcept {
  try {
    translate(thrown, nullptr);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

} // namespace ingot::python

NB_MODULE(_core, module) {
  using namespace ingot::python;
  nb::register_exception_translator(translate);
  // A model that lives until the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  bind_plain_array(module);
  bind_runtime(module);
  bind_entry(module);
  bind_batcher(module);
  bind_dist(module);
  bind_lm(module);
  bind_write(module);
  bind_exprs(module);
  bind_edges(module);
  bind_tile(module);
  bind_gpu_kernel(module);
  bind_native_op(module);
  bind_native_call(module);
}

#include <cstring>

#include "base/error.hpp"
#include "python/bindings.hpp"

namespace nb = nanobind;

namespace ingot::python {
namespace {

const char* class_name(Fault fault) {
  switch (fault) {
  case Fault::package:
    return "PackageError";
  case Fault::input:
  case Fault::argument:
    return "InputError";
  case Fault::device:
    return "DeviceError";
  case Fault::internal:
    break;
  }
  return "Error";
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a damaged file, so it need not be UTF-8.
    const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "backslashreplace"));
    const nb::object type = nb::module_::import_("ingot.errors").attr(class_name(error.fault()));
    PyErr_SetObject(type.ptr(), message.ptr());
  }
}

} // namespace
} // namespace ingot::python

NB_MODULE(_core, module) {
  using namespace ingot::python;
  nb::register_exception_translator(translate);
  bind_write(module);
  bind_tile(module);
  bind_gpu_kernel(module);
}

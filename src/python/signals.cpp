#include "python/signals.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

namespace ingot::python {

void poll_ctrl_c() {
  // Python runs handlers only on the main thread, so no other need wait for the GIL.
  if (::syscall(SYS_gettid) != ::getpid()) {
    return;
  }
  const nanobind::gil_scoped_acquire locked;
  if (PyOS_InterruptOccurred() != 0) {
    const nanobind::object handler = nanobind::module_::import_("signal").attr("getsignal")(SIGINT);
    auto* frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    if (PyCallable_Check(handler.ptr()) != 0) {
      handler(SIGINT, nanobind::handle(frame != nullptr ? frame : Py_None));
    }
  }
}

} // namespace ingot::python

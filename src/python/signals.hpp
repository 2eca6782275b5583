#pragma once

#include <nanobind/nanobind.h>

#include <ingot/ingot.hpp>

#include "base/interrupt.hpp"

namespace ingot::python {

/// Runs Python's handler of SIGINT if that signal has come, and throws what it raises. Other signals' handlers wait for
/// the call to return, since they may well use the model, as one that reloads its weights does.
void poll_ctrl_c();

/// Runs work of the engine without the GIL, so that Ctrl-C can end it.
template <class Work> auto unlocked(Work work) {
  const Interruptible interruptible(poll_ctrl_c);
  try {
    const nanobind::gil_scoped_release release;
    return work();
  } catch (const Exception&) {
    interruptible.rethrow();
    throw;
  }
}

} // namespace ingot::python

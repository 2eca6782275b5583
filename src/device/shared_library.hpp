#pragma once

#include <dlfcn.h>

#include "base/error.hpp"

namespace ingot::device {

/// Sets `function` to a symbol of a library from dlopen(). Vendor libraries are never closed: they do not survive it.
template <class Signature> void resolve(void* library, const char* owner, const char* symbol, Signature*& function) {
  function = reinterpret_cast<Signature*>(dlsym(library, symbol));
  if (function == nullptr) {
    fail(Fault::device, owner, " is too old: it has no ", symbol);
  }
}

} // namespace ingot::device

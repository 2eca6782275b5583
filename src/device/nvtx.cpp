#include "device/nvtx.hpp"

#ifdef INGOT_NVTX

// Also finds a tool that was preloaded.
#define NVTX_SUPPORT_ALREADY_INJECTED_LIBRARY 1
#include <nvtx3/nvToolsExt.h>
#include <sys/auxv.h>

#include "base/text.hpp"

namespace ingot::device::nvtx {
namespace {

bool attach() {
  // NVTX opens whatever library the environment names, which a setuid program must not do.
  if (getauxval(AT_SECURE) != 0) {
    return false;
  }
  nvtxInitialize(nullptr);
  // NVTX has no call that tells whether a tool is attached. It leaves null the functions that no tool has replaced.
  return NVTX_VERSIONED_IDENTIFIER(nvtxGlobals).nvtxRangePushA_impl_fnptr != nullptr;
}

} // namespace

bool attached() {
  static const bool found = attach();
  return found;
}

void push(const std::string& name) { nvtxRangePushA(plain_text(name).c_str()); }

void pop() noexcept { nvtxRangePop(); }

} // namespace ingot::device::nvtx

#else

namespace ingot::device::nvtx {

bool attached() { return false; }

void push(const std::string& /*name*/) {}

void pop() noexcept {}

} // namespace ingot::device::nvtx

#endif

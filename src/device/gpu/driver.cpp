#include "device/gpu/driver.hpp"

#include <algorithm>

#include "device/shared_library.hpp"

namespace ingot::device {
namespace {

// An uncorrectable memory error, then the faults of a kernel: an illegal address, a timeout, an assertion, and so on.
constexpr std::array kStickyErrors{214, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721};

} // namespace

void Driver::raise(cuda::Result result, std::string_view what, std::string_view name) const {
  const char* code = nullptr;
  const char* text = nullptr;
  error_name(result, &code);
  error_string(result, &text);
  const bool sticky = std::ranges::count(kStickyErrors, result) != 0;
  fail(Fault::device, "cannot ", what, name.empty() ? "" : concat(" '", name, "'"), ": ",
       text != nullptr ? text : "unknown error", " (", code != nullptr ? code : concat(result), ")",
       result == cuda::kErrorAssert
           ? ". An index was out of range, or another check in a kernel failed. Standard error names it, and "
             "standard output has the index"
           : "",
       sticky
           ? ". A kernel faulted, perhaps in an earlier call, and the GPU's context is lost: nothing in this process "
             "can use that GPU again"
           : "");
}

Driver open_cuda_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(Fault::device, "no NVIDIA driver was found (libcuda.so.1)");
  }
  Driver driver;
#define INGOT_RESOLVE(name, symbol, parameters) resolve(library, "the NVIDIA driver", #symbol, driver.name);
  INGOT_DRIVER_FUNCTIONS(INGOT_RESOLVE)
#undef INGOT_RESOLVE
  driver.check(driver.init(0), "start the NVIDIA driver");
  return driver;
}

} // namespace ingot::device

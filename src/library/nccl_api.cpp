#include "library/nccl_api.hpp"

#include "device/shared_library.hpp"
#include "library/open.hpp"

namespace ingot::library::nccl {
namespace {

Api open_api() {
  void* library = open({{"libnccl.so.2", "nvidia/nccl/lib"}});
  if (library == nullptr) {
    fail(Fault::device, "NCCL was not found: put libnccl.so.2 on the library path, or install NVIDIA's wheel of it");
  }
  Api table;
#define INGOT_RESOLVE(name, symbol, parameters) device::resolve(library, "NCCL", #symbol, table.name);
  INGOT_NCCL_FUNCTIONS(INGOT_RESOLVE)
#undef INGOT_RESOLVE
  device::resolve(library, "NCCL", "ncclGetErrorString", table.error_string);
  device::resolve(library, "NCCL", "ncclGetLastError", table.last_error);
  if (int version = 0; table.version(&version) != kSuccess || version < kOldestVersion) {
    fail(Fault::device, "NCCL is too old: expected version ", kOldestVersion, " or later, got ", version);
  }
  return table;
}

} // namespace

const Api& api() {
  static const Api table = open_api();
  return table;
}

} // namespace ingot::library::nccl

#include "library/cublaslt_api.hpp"

#include <optional>

#include "device/shared_library.hpp"
#include "library/open.hpp"

namespace ingot::library::lt {
namespace {

std::optional<Api> open_api() {
  void* library = open({{"libcublasLt.so.13", "nvidia/cu13/lib"}, {"libcublasLt.so.12", "nvidia/cublas/lib"}});
  if (library == nullptr) {
    return std::nullopt;
  }
  Api table;
  try {
#define INGOT_RESOLVE(name, symbol, parameters) device::resolve(library, "cuBLASLt", #symbol, table.name);
    INGOT_CUBLASLT_FUNCTIONS(INGOT_RESOLVE)
#undef INGOT_RESOLVE
  } catch (const Error&) {
    return std::nullopt; // As with none, steps run their next alternative.
  }
  return table;
}

} // namespace

const Api* api() {
  static const std::optional<Api> table = open_api();
  return table ? &*table : nullptr;
}

} // namespace ingot::library::lt

#include "library/cudnn_api.hpp"

#include <optional>

#include "device/shared_library.hpp"
#include "library/open.hpp"

namespace ingot::library::dnn {
namespace {

/// Older ones want another value than minus infinity under the causal mask.
constexpr std::size_t kOldest = 91000;

std::optional<Api> open_api() {
  void* library = open({{"libcudnn.so.9", "nvidia/cudnn/lib"}});
  const auto version =
      reinterpret_cast<std::size_t (*)()>(library != nullptr ? dlsym(library, "cudnnGetVersion") : nullptr);
  if (version == nullptr || version() < kOldest) {
    return std::nullopt;
  }
  Api table;
#define INGOT_RESOLVE(name, symbol, parameters) device::resolve(library, "cuDNN", #symbol, table.name);
  INGOT_CUDNN_FUNCTIONS(INGOT_RESOLVE)
#undef INGOT_RESOLVE
  return table;
}

} // namespace

const Api* api() {
  static const std::optional<Api> table = open_api();
  return table ? &*table : nullptr;
}

} // namespace ingot::library::dnn

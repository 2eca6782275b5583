#include "library/cublaslt_api.hpp"

#include <filesystem>
#include <optional>
#include <string>

#include "device/shared_library.hpp"

namespace ingot::library::lt {
namespace {

constexpr std::array kNames{"libcublasLt.so.13", "libcublasLt.so.12"};
constexpr std::array kWheelFolders{"nvidia/cu13/lib", "nvidia/cublas/lib"};

/// NVIDIA's wheels install beside ours, one or two folders above the module or libingot.
void* open_from_wheel() {
  Dl_info self{};
  if (dladdr(&kNames, &self) == 0 || self.dli_fname == nullptr) {
    return nullptr;
  }
  std::filesystem::path folder = std::filesystem::path(self.dli_fname).parent_path();
  for (int level = 0; level < 2; ++level) {
    folder = folder.parent_path();
    for (std::size_t i = 0; i < kNames.size() && folder.is_absolute(); ++i) {
      if (void* library = dlopen((folder / kWheelFolders[i] / kNames[i]).c_str(), RTLD_LAZY | RTLD_LOCAL)) {
        return library;
      }
    }
  }
  return nullptr;
}

void* open_library() {
  // A copy that the process already has comes first: a second one would cost as much again to load.
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const char* name : kNames) {
      if (void* library = dlopen(name, RTLD_LAZY | RTLD_LOCAL | flags)) {
        return library;
      }
    }
  }
  return open_from_wheel();
}

std::optional<Api> open_api() {
  void* library = open_library();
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

#include "library/open.hpp"

#include <dlfcn.h>

#include <filesystem>

namespace ingot::library {
namespace {

constexpr int kFlags = RTLD_LAZY | RTLD_LOCAL;

/// NVIDIA's wheels install one or two folders above the module or libingot.
void* open_from_wheel(std::initializer_list<File> files) {
  Dl_info self{};
  if (dladdr(&kFlags, &self) == 0 || self.dli_fname == nullptr) {
    return nullptr;
  }
  std::filesystem::path folder = std::filesystem::path(self.dli_fname).parent_path();
  for (int level = 0; level < 2 && folder.is_absolute(); ++level) {
    folder = folder.parent_path();
    for (const File& file : files) {
      if (void* library = dlopen((folder / file.wheel_folder / file.name).c_str(), kFlags)) {
        return library;
      }
    }
  }
  return nullptr;
}

} // namespace

void* open(std::initializer_list<File> files) {
  // A copy that the process already has comes first: a second one would cost as much again to load.
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const File& file : files) {
      if (void* library = dlopen(file.name, kFlags | flags)) {
        return library;
      }
    }
  }
  return open_from_wheel(files);
}

} // namespace ingot::library

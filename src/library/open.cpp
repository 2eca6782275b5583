#include "library/open.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <vector>

namespace ingot::library {
namespace {

constexpr int kFlags = RTLD_LAZY | RTLD_LOCAL;

/// NVIDIA's wheels install one or two folders above the module or libingot. The command lies in its environment's bin.
std::vector<std::filesystem::path> wheel_roots() {
  namespace fs = std::filesystem;
  std::vector<fs::path> roots;
  Dl_info self{};
  if (dladdr(&kFlags, &self) == 0 || self.dli_fname == nullptr) {
    return roots;
  }
  fs::path folder = fs::path(self.dli_fname).parent_path();
  for (int level = 0; level < 2 && folder.is_absolute(); ++level) {
    folder = folder.parent_path();
    roots.push_back(folder);
  }
  std::error_code error;
  const fs::path program = fs::read_symlink("/proc/self/exe", error);
  if (program.filename() == "ingot") {
    for (fs::directory_iterator it(program.parent_path().parent_path() / "lib", error), end; it != end;
         it.increment(error)) {
      if (it->path().filename().string().starts_with("python3")) {
        roots.push_back(it->path() / "site-packages");
      }
    }
  }
  return roots;
}

void* open_from_wheel(std::initializer_list<File> files) {
  for (const std::filesystem::path& folder : wheel_roots()) {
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

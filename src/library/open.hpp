#pragma once

#include <initializer_list>

namespace ingot::library {

/// One of a vendor library's files, and the folder that holds it in NVIDIA's wheel, such as "nvidia/cudnn/lib".
struct File {
  const char* name;
  const char* wheel_folder;
};

/// A handle from dlopen(), or null. It looks in the process, then on the loader's path, then in wheels beside ours.
void* open(std::initializer_list<File> files);

} // namespace ingot::library

#pragma once

// Both writers stream from the caller's memory into a temporary file, flush it and rename it, so `path` holds the old
// file or the whole new one. Each tensor starts at a multiple of its element size. They throw Fault::argument for a
// bad tensor, and Fault::package when the file cannot be written.

#include <string>
#include <vector>

#include "package/safetensors.hpp"

namespace ingot {

void write_safetensors(const std::string& path, std::vector<StoredTensor> tensors, const Metadata& metadata = {});

/// `tensors` are the weights, the manifest, the plans and the kernels. This adds the metadata and the checksums.
void write_package(const std::string& path, std::vector<StoredTensor> tensors);

/// A U8 tensor that views `bytes`.
StoredTensor blob(std::string name, std::string_view bytes);

} // namespace ingot

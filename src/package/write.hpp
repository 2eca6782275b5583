#pragma once

// The writers stream from the caller's memory into a temporary file, flush it and rename it, so `path` holds the old
// file or the whole new one. Each tensor starts at a multiple of its element size. They throw Fault::argument for a
// bad tensor, and Fault::package when the file cannot be written.

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "package/safetensors.hpp"

namespace ingot {

using Sink = std::function<void(std::span<const std::byte>)>;
/// By name, for tensors that are never whole in host memory and so have no `bytes`: a function that gives the sink
/// their bytes in order.
using Pieces = std::map<std::string, std::function<void(const Sink&)>>;

void write_safetensors(const std::string& path, std::vector<StoredTensor> tensors, const Metadata& metadata = {},
                       const Pieces& pieces = {});

/// A safetensors file whose metadata has, besides `more`, a mark for each weight: its checksum. Gives those by name.
Metadata write_weights(const std::string& path, std::vector<StoredTensor> tensors, const Pieces& pieces = {},
                       const Metadata& more = {});

/// As write_weights(), for tensors of other files.
void copy_weights(const std::string& path, std::span<const FileTensor* const> tensors, const Metadata& more);

/// Whether the file's header is, byte for byte, what these writers make of its tensors and metadata. Other libraries
/// order, space and pad theirs differently.
bool has_our_header(const SafetensorsFile& file);

/// `tensors` are the weights, the manifest, the plans and the kernels. This adds the metadata and the checksums.
/// Without `flush`, it returns before the disk has the file.
void write_package(const std::string& path, std::vector<StoredTensor> tensors, const Pieces& pieces = {},
                   bool flush = true);

/// A U8 tensor that views `bytes`.
StoredTensor blob(std::string name, std::string_view bytes);

} // namespace ingot

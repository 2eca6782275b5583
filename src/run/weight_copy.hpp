#pragma once

// Moves weights from files to a device. Nothing refers to a file afterwards, so no later change to it matters.

#include <vector>

#include "device/memory.hpp"
#include "package/safetensors.hpp"

namespace ingot::run {

/// Whether every byte is zero. A tensor for which that holds has been checked.
bool is_all_zero(const FileTensor& tensor);

/// Whether two allocations of one size hold the same bytes. Needs a Scope.
bool same_bytes(device::Device& device, const device::Memory& a, const device::Memory& b, device::Stream stream);

struct Upload {
  const FileTensor* from;
  device::View to;
};

/// Copies several tensors at once, each a few rows at a time, so that the host never holds a whole one. It throws for
/// a damaged tensor after it has written some of them. Needs a Scope.
void upload(device::Device& device, std::vector<Upload> uploads, device::Stream stream);

} // namespace ingot::run

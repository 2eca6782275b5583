#pragma once

// Moves weights from files to a device. Nothing refers to a file afterwards, so no later change to it matters.

#include "device/memory.hpp"
#include "package/safetensors.hpp"

namespace ingot::run {

/// The tensor's checked bytes, in memory of the CPU device.
device::Memory read_to_host(const FileTensor& tensor);

/// Whether every byte is zero. A tensor for which that holds has been checked.
bool is_all_zero(const FileTensor& tensor);

/// Whether two allocations of one size hold the same bytes. Needs a Scope.
bool same_bytes(device::Device& device, const device::Memory& a, const device::Memory& b, device::Stream stream);

/// Copies tensors a few rows at a time, so that the host never holds a whole one. Needs a Scope.
class Uploader {
public:
  Uploader(device::Device& device, device::Stream stream) : device_(device), stream_(stream) {}

  /// Throws for a damaged tensor, after it has written some of `to`.
  void copy(const FileTensor& tensor, const device::View& to);
  /// The same, from row-major bytes in host memory.
  void copy(std::byte* from, const device::View& to);

private:
  void copy_rows(TensorReader& reader, device::View to);

  device::Device& device_;
  device::Stream stream_;
  device::Memory piece_;
};

} // namespace ingot::run

#pragma once

// The C API's tensors in the runtime's terms.

#include <ingot/ingot.h>

#include <optional>
#include <span>
#include <string>

#include "base/dtype.hpp"
#include "base/shape.hpp"
#include "device/device.hpp"

namespace ingot::run {

inline ingot_dtype to_api(DType dtype) {
  return {info_of(dtype).dlpack_code, static_cast<std::uint8_t>(8 * info_of(dtype).size), 1};
}
inline ingot_device to_api(device::Id id) { return {static_cast<std::int32_t>(id.kind), id.index}; }

inline bool has_dtype(const ingot_tensor& tensor, DType dtype) {
  const ingot_dtype wanted = to_api(dtype);
  return tensor.dtype.code == wanted.code && tensor.dtype.bits == wanted.bits && tensor.dtype.lanes == 1;
}
inline bool on_host(const ingot_tensor& tensor) {
  return tensor.device.type == INGOT_DEVICE_CPU || tensor.device.type == INGOT_DEVICE_CUDA_HOST ||
         tensor.device.type == INGOT_DEVICE_ROCM_HOST;
}
inline bool is_on(const ingot_tensor& tensor, device::Id id) {
  return id.kind == device::Kind::cpu
             ? on_host(tensor)
             : tensor.device.type == static_cast<std::int32_t>(id.kind) && tensor.device.index == id.index;
}
inline std::byte* data_of(const ingot_tensor& tensor) {
  return device::to_address(device::to_word(tensor.data) + tensor.byte_offset);
}
inline std::span<const std::int64_t> sizes_of(const ingot_tensor& tensor) {
  return {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
}

/// For a tensor whose rank, sizes and dtype have been checked.
device::View view_of(const ingot_tensor& tensor);

/// True unless the two provably share no byte.
bool may_overlap(const device::View& a, const device::View& b);

// For messages.
std::string print(ingot_dtype dtype);
std::string print(ingot_device device);

} // namespace ingot::run

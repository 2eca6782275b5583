#pragma once

// The part of PyTorch's stable C ABI (torch/csrc/stable/c/shim.h and what it includes) that serves an op.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace ingot::python {

/// A StableIValue: a number's bits, or a pointer that the op must free.
using Word = std::uint64_t;
/// The arguments, how many there are, and how many results.
using BoxedKernel = void (*)(Word*, std::uint64_t, std::uint64_t);
using TorchHandle = std::unique_ptr<void, std::int32_t (*)(void*)>;

// Our name, PyTorch's symbol, and the parameters. Each returns zero for success.
// clang-format off
#define INGOT_OP_FUNCTIONS(X)                                                                                          \
  X(library_open, aoti_torch_library_init_impl, (const char*, const char*, const char*, std::uint32_t, void**))        \
  X(library_serve, torch_library_impl, (void*, const char*, BoxedKernel, std::uint64_t))                               \
  X(tensor_new, aoti_torch_empty_strided, (std::int64_t, const std::int64_t*, const std::int64_t*, std::int32_t,       \
                                           std::int32_t, std::int32_t, void**))                                        \
  X(tensor_delete, aoti_torch_delete_tensor_object, (void*))                                                           \
  X(tensor_data, aoti_torch_get_data_ptr, (void*, void**))                                                             \
  X(tensor_dtype, aoti_torch_get_dtype, (void*, std::int32_t*))                                                        \
  X(tensor_device_type, aoti_torch_get_device_type, (void*, std::int32_t*))                                            \
  X(tensor_device_index, aoti_torch_get_device_index, (void*, std::int32_t*))                                          \
  X(tensor_offset, aoti_torch_get_storage_offset, (void*, std::int64_t*))                                              \
  X(storage_bytes, aoti_torch_get_storage_size, (void*, std::int64_t*))                                                \
  X(list_size, torch_list_size, (void*, std::size_t*))                                                                 \
  X(list_item, torch_list_get_item, (void*, std::size_t, Word*))                                                       \
  X(list_delete, torch_delete_list, (void*))
// clang-format on

/// The libtorch that this process has already loaded. Thread-safe. Failures throw Fault::device.
class TorchAbi {
public:
  static const TorchAbi& get();

#define INGOT_MEMBER(name, symbol, parameters) std::int32_t(*name) parameters = nullptr;
  INGOT_OP_FUNCTIONS(INGOT_MEMBER)
#undef INGOT_MEMBER

  /// The number that the ABI gives to a name such as "dtype_float32" or "device_type_cuda".
  [[nodiscard]] std::int32_t constant(const std::string& name) const;
  /// Where PyTorch queues this thread's work for that GPU.
  [[nodiscard]] void* current_stream(std::int32_t device) const;
  /// Has `kernel` run the op, for tensors on any device, until the process ends.
  void serve(const std::string& space, const std::string& op, BoxedKernel kernel) const;

private:
  TorchAbi();

  void* library_;
  std::int32_t (*current_stream_)(std::int32_t, void**) = nullptr;
};

/// Throws Fault::device when a function of the ABI has failed to do `what`.
void check_torch(std::int32_t status, const char* what);

} // namespace ingot::python

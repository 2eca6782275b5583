#pragma once

// The part of PyTorch's stable C ABI that the bridge calls: torch/csrc/stable/c/shim.h and what it includes.

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/dtype.hpp"

namespace ingot::bridge {

/// A StableIValue: a number's bits, or an owning pointer.
using Word = std::uint64_t;
/// Owns a tensor, a list or a guard.
using Handle = std::unique_ptr<void, std::int32_t (*)(void*)>;

constexpr std::uint64_t abi_version(std::uint64_t major, std::uint64_t minor) { return major << 56U | minor << 48U; }

// Our name, PyTorch's symbol, and the parameters. Each returns zero for success.
// clang-format off
#define INGOT_TORCH_FUNCTIONS(X)                                                                                       \
  X(call, torch_call_dispatcher, (const char*, const char*, Word*, std::uint64_t))                                     \
  X(tensor_view, aoti_torch_create_tensor_from_blob, (void*, std::int64_t, const std::int64_t*, const std::int64_t*,   \
                                                      std::int64_t, std::int32_t, std::int32_t, std::int32_t, void**)) \
  X(tensor_undefined, aoti_torch_new_uninitialized_tensor, (void**))                                                   \
  X(tensor_delete, aoti_torch_delete_tensor_object, (void*))                                                           \
  X(tensor_defined, aoti_torch_is_defined, (void*, bool*))                                                             \
  X(tensor_dtype, aoti_torch_get_dtype, (void*, std::int32_t*))                                                        \
  X(tensor_rank, aoti_torch_get_dim, (void*, std::int64_t*))                                                           \
  X(tensor_sizes, aoti_torch_get_sizes, (void*, std::int64_t**))                                                       \
  X(tensor_copy, aoti_torch_copy_, (void*, void*, std::int32_t))                                                       \
  X(list_new, torch_new_list_reserve_size, (std::size_t, void**))                                                      \
  X(list_push, torch_list_push_back, (void*, Word))                                                                    \
  X(list_size, torch_list_size, (void*, std::size_t*))                                                                 \
  X(list_item, torch_list_get_item, (void*, std::size_t, Word*))                                                       \
  X(list_delete, torch_delete_list, (void*))                                                                           \
  X(string_new, torch_new_string_handle, (const char*, std::size_t, void**))
// clang-format on

/// An open libtorch. Thread-safe. Failures throw Fault::device.
class Torch {
public:
  /// Libraries are never closed, since the dispatcher keeps pointers into them.
  static const Torch& open(const char* path);
  static void open_extension(const char* path);

#define INGOT_MEMBER(name, symbol, parameters) std::int32_t(*name) parameters = nullptr;
  INGOT_TORCH_FUNCTIONS(INGOT_MEMBER)
#undef INGOT_MEMBER

  /// With no patch number.
  [[nodiscard]] std::uint64_t version() const { return version_; }
  /// The number that the ABI gives to, say, the "dtype" called "float32".
  [[nodiscard]] std::int32_t constant(std::string_view kind, std::string_view name) const;
  [[nodiscard]] std::int32_t dtype(DType dtype) const { return dtypes_[static_cast<std::size_t>(dtype)]; }
  [[nodiscard]] std::int32_t device_type(bool cuda) const { return cuda ? cuda_ : cpu_; }

  /// The schema that an op is registered with, as PyTorch prints it.
  [[nodiscard]] std::string schema_of(const std::string& name, const std::string& overload) const;

  /// Throws unless this libtorch was built with CUDA.
  void need_cuda() const;
  /// PyTorch queues this thread's work on the stream for as long as the result lives.
  [[nodiscard]] Handle use_stream(void* stream, std::int32_t device) const;

private:
  explicit Torch(void* library);

  void* library_;
  std::uint64_t version_ = 0;
  std::array<std::int32_t, kDTypes.size()> dtypes_{};
  std::int32_t cpu_ = 0;
  std::int32_t cuda_ = 0;
  std::int32_t (*guard_new_)(void*, std::int32_t, void**) = nullptr;
  std::int32_t (*guard_delete_)(void*) = nullptr;
};

/// Throws Fault::device when a function of the ABI has failed to do `what`.
void check(std::int32_t status, std::string_view what);

} // namespace ingot::bridge

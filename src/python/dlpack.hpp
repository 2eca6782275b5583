#pragma once

// The parts of DLPack's ABI, major version 1, that the binding uses. ingot_tensor is its DLTensor.
// DLPack has no wheel of its own. test_dlpack_declarations.py compares these with its header.

#include <ingot/ingot.h>

#include <cstdint>

namespace ingot::python::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::uint64_t kReadOnly = 1;
inline constexpr std::uint64_t kCopied = 2;

inline constexpr const char* kCapsule = "dltensor";
inline constexpr const char* kVersionedCapsule = "dltensor_versioned";
inline constexpr const char* kExchangeCapsule = "dlpack_exchange_api";

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Managed {
  ingot_tensor tensor;
  void* context;
  void (*deleter)(Managed*);
};

struct VersionedManaged {
  Version version;
  void* context;
  void (*deleter)(VersionedManaged*);
  std::uint64_t flags;
  ingot_tensor tensor;
};

/// What a type's __dlpack_c_exchange_api__ points to. The functions return 0, or set a Python error.
struct ExchangeApi {
  Version version;
  void* previous;
  void* allocate;
  void* managed_from_object;
  void* managed_to_object;
  int (*view)(void* object, ingot_tensor* tensor); ///< may be null
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

} // namespace ingot::python::dlpack

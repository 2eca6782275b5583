#pragma once

// The few types and constants of CUDA's driver API that Ingot uses, so that building needs no toolkit. A test compares
// them with cuda.h. Device addresses are plain pointers, which have the same ABI.

#include <array>
#include <cstddef>
#include <cstdint>

namespace ingot::device::cuda {

using Result = int;
using Handle = void*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kErrorOutOfMemory = 2;
inline constexpr Result kErrorNotReady = 600;
inline constexpr Result kErrorAssert = 710;

inline constexpr int kDeviceMaxThreadsPerBlock = 1;
inline constexpr int kDeviceMultiprocessorCount = 16;
inline constexpr int kDeviceComputeCapabilityMajor = 75;
inline constexpr int kDeviceComputeCapabilityMinor = 76;
inline constexpr int kDeviceMaxSharedMemoryOptIn = 97;
inline constexpr int kDeviceHostPageTables = 100;
inline constexpr int kDeviceVirtualMemory = 102;

inline constexpr int kPointerMemoryType = 2;

inline constexpr int kFunctionMaxThreadsPerBlock = 0;
inline constexpr int kFunctionSharedSizeBytes = 1;
inline constexpr int kFunctionMaxDynamicSharedSizeBytes = 8;
inline constexpr int kFunctionNonPortableClusterSizeAllowed = 14;

inline constexpr int kLaunchCooperative = 2;
inline constexpr int kLaunchClusterDimension = 4;
inline constexpr int kLaunchProgrammaticStreamSerialization = 6;
inline constexpr int kLaunchDeviceUpdatable = 13;

inline constexpr int kNodeConditional = 13;
inline constexpr int kConditionIf = 0;
inline constexpr int kConditionWhile = 1;

inline constexpr unsigned kPinnedPortable = 1;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr std::uint64_t kStreamLegacy = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kCaptureStatusNone = 0;
inline constexpr unsigned kObjectNoDestructorSync = 1;
inline constexpr unsigned kDotVerbose = 1;
inline constexpr int kTensorMapL2Promotion128 = 2;

struct KernelNodeParams {
  Handle function = nullptr;
  std::array<unsigned, 3> grid{};
  std::array<unsigned, 3> block{};
  unsigned shared = 0;
  void** parameters = nullptr;
  void** extra = nullptr;
  Handle kernel = nullptr;
  Handle context = nullptr;
};

/// The parameters of any node, as a conditional one uses them. The driver fills in `bodies`.
struct ConditionalNodeParams {
  int node_type = kNodeConditional;
  std::array<int, 3> reserved{};
  std::uint64_t condition = 0;
  int type = kConditionIf;
  unsigned size = 1;
  Handle* bodies = nullptr;
  Handle context = nullptr;
  std::array<std::uint64_t, 26> unused{};
};

struct LaunchAttribute {
  int id = 0;
  alignas(8) std::array<unsigned, 16> value{};
};

/// The value of kLaunchDeviceUpdatable. The driver fills in `node`.
struct DeviceUpdatable {
  int enabled = 1;
  Handle node = nullptr;
  std::array<std::uint8_t, 48> reserved{};
};

struct LaunchConfig {
  std::array<unsigned, 3> grid{};
  std::array<unsigned, 3> block{};
  unsigned shared = 0;
  Handle stream = nullptr;
  const LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

struct EdgeData {
  std::uint8_t from_port = 0;
  std::uint8_t to_port = 0;
  std::uint8_t type = 0;
  std::array<std::uint8_t, 5> reserved{};
};

inline constexpr EdgeData kProgrammaticEdge{1, 0, 1, {}};

struct Location {
  int type = 1; ///< a device
  int id = 0;
};

struct AllocationProperties {
  int type = 1; ///< pinned
  int handle_types = 0;
  Location location;
  void* win32_metadata = nullptr;
  std::array<std::uint8_t, 8> flags{};
};

struct AccessDescription {
  Location location;
  int flags = 3; ///< read and write
};

} // namespace ingot::device::cuda

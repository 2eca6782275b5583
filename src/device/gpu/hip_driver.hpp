#pragma once

// AMD's HIP runtime as a driver table. The declarations are those of HIP 7.1, so that building needs no ROCm; a test
// compares them with hip_runtime_api.h.

#include <array>
#include <vector>

#include "device/device.hpp"
#include "device/gpu/driver.hpp"

namespace ingot::device {
namespace hip {

inline constexpr int kCopyDefault = 4; ///< the addresses tell the direction

/// The fields that Ingot reads of hipDeviceProp_tR0600.
struct Properties {
  std::array<char, 256> name;
  std::array<char, 32> skipped_0;
  std::size_t total_memory;
  std::size_t shared_memory;
  int registers;
  int wave_size;
  std::size_t max_pitch;
  int max_threads;
  std::array<char, 64> skipped_1;
  int processors;
  std::array<char, 768> skipped_2;
  std::array<char, 256> architecture; ///< "gfx942:sramecc+:xnack-"
  std::array<char, 56> skipped_3;
};

struct PointerAttributes {
  int type = 0; ///< 0 for memory that HIP does not know
  int device = 0;
  void* on_device = nullptr;
  void* on_host = nullptr;
  int managed = 0;
  unsigned flags = 0;
};

struct KernelNode {
  std::array<unsigned, 3> block{};
  void** extra = nullptr;
  void* function = nullptr;
  std::array<unsigned, 3> grid{};
  void** parameters = nullptr;
  unsigned shared = 0;
};

struct FillNode {
  void* to = nullptr;
  unsigned item = 1;
  std::size_t rows = 1;
  std::size_t pitch = 0;
  unsigned value = 0;
  std::size_t width = 0;
};

// clang-format off
// The members of Driver that HIP has as they are, with its symbols. Their constants and error codes are CUDA's too.
#define INGOT_HIP_SAME_FUNCTIONS(X)                                                                                    \
  X(init, hipInit)                                                                                                     \
  X(error_string, hipDrvGetErrorString)                                                                                \
  X(device_count, hipGetDeviceCount)                                                                                   \
  X(device_get, hipDeviceGet)                                                                                          \
  X(allocate, hipMalloc)                                                                                               \
  X(release, hipFree)                                                                                                  \
  X(pinned_allocate, hipHostMalloc)                                                                                    \
  X(pinned_release, hipHostFree)                                                                                       \
  X(stream_create, hipStreamCreateWithFlags)                                                                           \
  X(stream_destroy, hipStreamDestroy)                                                                                  \
  X(stream_synchronize, hipStreamSynchronize)                                                                          \
  X(stream_wait, hipStreamWaitEvent)                                                                                   \
  X(stream_id, hipStreamGetId)                                                                                         \
  X(capture_mode, hipThreadExchangeStreamCaptureMode)                                                                  \
  X(object_create, hipUserObjectCreate)                                                                                \
  X(object_release, hipUserObjectRelease)                                                                              \
  X(object_retain, hipGraphRetainUserObject)                                                                           \
  X(event_create, hipEventCreateWithFlags)                                                                             \
  X(event_destroy, hipEventDestroy)                                                                                    \
  X(event_record, hipEventRecord)                                                                                      \
  X(event_synchronize, hipEventSynchronize)                                                                            \
  X(event_elapsed, hipEventElapsedTime)                                                                                \
  X(launch_host, hipLaunchHostFunc)                                                                                    \
  X(module_load, hipModuleLoadData)                                                                                    \
  X(module_unload, hipModuleUnload)                                                                                    \
  X(module_function, hipModuleGetFunction)                                                                             \
  X(function_get, hipFuncGetAttribute)                                                                                 \
  X(occupancy, hipModuleOccupancyMaxActiveBlocksPerMultiprocessor)                                                     \
  X(graph_create, hipGraphCreate)                                                                                      \
  X(graph_destroy, hipGraphDestroy)                                                                                    \
  X(graph_print, hipGraphDebugDotPrint)                                                                                \
  X(instantiate, hipGraphInstantiateWithFlags)                                                                         \
  X(exec_destroy, hipGraphExecDestroy)                                                                                 \
  X(exec_launch, hipGraphLaunch)

// The others that Ingot calls: our name, HIP's symbol, and the parameters.
#define INGOT_HIP_OWN_FUNCTIONS(X)                                                                                     \
  X(error_name, hipDrvGetErrorName, (int, const char**))                                                               \
  X(take_error, hipGetLastError, ())                                                                                   \
  X(properties, hipGetDevicePropertiesR0600, (Properties*, int))                                                       \
  X(get_device, hipGetDevice, (int*))                                                                                  \
  X(set_device, hipSetDevice, (int))                                                                                   \
  X(copy, hipMemcpyAsync, (void*, const void*, std::size_t, int, void*))                                               \
  X(copy_rows, hipMemcpy2DAsync, (void*, std::size_t, const void*, std::size_t, std::size_t, std::size_t, int, void*)) \
  X(fill, hipMemsetAsync, (void*, int, std::size_t, void*))                                                            \
  X(pointer_attributes, hipPointerGetAttributes, (PointerAttributes*, const void*))                                    \
  X(capture_info, hipStreamGetCaptureInfo_v2, (void*, int*, std::uint64_t*, void**, void*, std::size_t*))              \
  X(add_kernel, hipGraphAddKernelNode, (void**, void*, void* const*, std::size_t, const KernelNode*))                  \
  X(add_fill, hipGraphAddMemsetNode, (void**, void*, void* const*, std::size_t, const FillNode*))                      \
  X(add_copy, hipGraphAddMemcpyNode1D, (void**, void*, void* const*, std::size_t, void*, const void*, std::size_t,     \
                                        int))                                                                          \
  X(event_query, hipEventQuery, (void*))                                                                               \
  X(launch, hipModuleLaunchKernel, (void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,       \
                                    void*, void**, void**))                                                            \
  X(launch_cooperative, hipModuleLaunchCooperativeKernel, (void*, unsigned, unsigned, unsigned, unsigned, unsigned,    \
                                                           unsigned, unsigned, void*, void**))
// clang-format on

struct Api {
#define INGOT_MEMBER(name, symbol, parameters) cuda::Result(*name) parameters = nullptr; // NOLINT(*-macro-parentheses)
  INGOT_HIP_OWN_FUNCTIONS(INGOT_MEMBER)
#undef INGOT_MEMBER
};

/// Once open_hip_driver() has succeeded.
const Api& api();

} // namespace hip

/// Opens and initialises libamdhip64, of HIP 7.1 or later; call it once. Throws Fault::device. The table lacks virtual
/// memory, tensor maps and patches of graphs, which a HIP device does without.
Driver open_hip_driver();

std::vector<Info> list_hip_gpus(const Driver& driver);

} // namespace ingot::device

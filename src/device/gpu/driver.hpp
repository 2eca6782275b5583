#pragma once

#include <string_view>

#include "device/gpu/cuda_types.hpp"

namespace ingot::device {

// Every driver function that Ingot calls: our name, CUDA's symbol, and the parameters. Each returns a cuda::Result.
// None synchronises the context, since that fails, and ruins the capture, while any stream is being captured.
// clang-format off
#define INGOT_DRIVER_FUNCTIONS(X)                                                                                      \
  X(init, cuInit, (unsigned))                                                                                          \
  X(version, cuDriverGetVersion, (int*))                                                                               \
  X(error_name, cuGetErrorName, (int, const char**))                                                                   \
  X(error_string, cuGetErrorString, (int, const char**))                                                               \
  X(device_count, cuDeviceGetCount, (int*))                                                                            \
  X(device_get, cuDeviceGet, (int*, int))                                                                              \
  X(device_name, cuDeviceGetName, (char*, int, int))                                                                   \
  X(device_attribute, cuDeviceGetAttribute, (int*, int, int))                                                          \
  X(device_memory, cuDeviceTotalMem_v2, (std::size_t*, int))                                                           \
  X(context_retain, cuDevicePrimaryCtxRetain, (void**, int))                                                           \
  X(context_current, cuCtxGetCurrent, (void**))                                                                        \
  X(context_push, cuCtxPushCurrent_v2, (void*))                                                                        \
  X(context_pop, cuCtxPopCurrent_v2, (void**))                                                                         \
  X(allocate, cuMemAlloc_v2, (void**, std::size_t))                                                                    \
  X(release, cuMemFree_v2, (void*))                                                                                    \
  X(pinned_allocate, cuMemHostAlloc, (void**, std::size_t, unsigned))                                                  \
  X(pinned_release, cuMemFreeHost, (void*))                                                                            \
  X(copy, cuMemcpyAsync, (void*, const void*, std::size_t, void*))                                                     \
  X(pointer_attributes, cuPointerGetAttributes, (unsigned, const int*, void**, const void*))                           \
  X(granularity, cuMemGetAllocationGranularity, (std::size_t*, const cuda::AllocationProperties*, int))                \
  X(address_reserve, cuMemAddressReserve, (void**, std::size_t, std::size_t, void*, std::uint64_t))                    \
  X(address_free, cuMemAddressFree, (void*, std::size_t))                                                              \
  X(pages_create, cuMemCreate, (std::uint64_t*, std::size_t, const cuda::AllocationProperties*, std::uint64_t))        \
  X(pages_release, cuMemRelease, (std::uint64_t))                                                                      \
  X(map, cuMemMap, (void*, std::size_t, std::size_t, std::uint64_t, std::uint64_t))                                    \
  X(unmap, cuMemUnmap, (void*, std::size_t))                                                                           \
  X(set_access, cuMemSetAccess, (void*, std::size_t, const cuda::AccessDescription*, std::size_t))                     \
  X(stream_create, cuStreamCreate, (void**, unsigned))                                                                 \
  X(stream_destroy, cuStreamDestroy_v2, (void*))                                                                       \
  X(stream_synchronize, cuStreamSynchronize, (void*))                                                                  \
  X(stream_wait, cuStreamWaitEvent, (void*, void*, unsigned))                                                          \
  X(stream_id, cuStreamGetId, (void*, std::uint64_t*))                                                                 \
  X(capture_info, cuStreamGetCaptureInfo_v3, (void*, int*, std::uint64_t*, void**, void*, void*, std::size_t*))        \
  X(capture_begin, cuStreamBeginCapture_v2, (void*, int))                                                              \
  X(capture_end, cuStreamEndCapture, (void*, void**))                                                                  \
  X(capture_mode, cuThreadExchangeStreamCaptureMode, (int*))                                                           \
  X(object_create, cuUserObjectCreate, (void**, void*, void (*)(void*), unsigned, unsigned))                           \
  X(object_release, cuUserObjectRelease, (void*, unsigned))                                                            \
  X(object_retain, cuGraphRetainUserObject, (void*, void*, unsigned, unsigned))                                        \
  X(event_create, cuEventCreate, (void**, unsigned))                                                                   \
  X(event_destroy, cuEventDestroy_v2, (void*))                                                                         \
  X(event_record, cuEventRecord, (void*, void*))                                                                       \
  X(event_query, cuEventQuery, (void*))                                                                                \
  X(event_synchronize, cuEventSynchronize, (void*))                                                                    \
  X(event_elapsed, cuEventElapsedTime, (float*, void*, void*))                                                         \
  X(launch_host, cuLaunchHostFunc, (void*, void (*)(void*), void*))                                                    \
  X(module_load, cuModuleLoadData, (void**, const void*))                                                              \
  X(module_unload, cuModuleUnload, (void*))                                                                            \
  X(module_function, cuModuleGetFunction, (void**, void*, const char*))                                                \
  X(function_get, cuFuncGetAttribute, (int*, int, void*))                                                              \
  X(function_set, cuFuncSetAttribute, (void*, int, int))                                                               \
  X(function_parameter, cuFuncGetParamInfo, (void*, std::size_t, std::size_t*, std::size_t*))                          \
  X(occupancy, cuOccupancyMaxActiveBlocksPerMultiprocessor, (int*, void*, int, std::size_t))                           \
  X(launch, cuLaunchKernelEx, (const cuda::LaunchConfig*, void*, void**, void**))                                      \
  X(tensor_map, cuTensorMapEncodeTiled, (void*, int, unsigned, void*, const std::uint64_t*, const std::uint64_t*,      \
                                         const unsigned*, const unsigned*, int, int, int, int))                        \
  X(graph_create, cuGraphCreate, (void**, unsigned))                                                                   \
  X(graph_destroy, cuGraphDestroy, (void*))                                                                            \
  X(graph_add_kernel, cuGraphAddKernelNode_v2, (void**, void*, void* const*, std::size_t,                              \
                                                const cuda::KernelNodeParams*))                                        \
  X(graph_add_child, cuGraphAddChildGraphNode, (void**, void*, void* const*, std::size_t, void*))                      \
  X(graph_add_conditional, cuGraphAddNode_v2, (void**, void*, void* const*, const cuda::EdgeData*, std::size_t,        \
                                               cuda::ConditionalNodeParams*))                                          \
  X(graph_condition, cuGraphConditionalHandleCreate, (std::uint64_t*, void*, void*, unsigned, unsigned))               \
  X(graph_add_edges, cuGraphAddDependencies_v2, (void*, void* const*, void* const*, const cuda::EdgeData*,             \
                                                 std::size_t))                                                         \
  X(graph_set_attribute, cuGraphKernelNodeSetAttribute, (void*, int, const void*))                                     \
  X(graph_print, cuGraphDebugDotPrint, (void*, const char*, unsigned))                                                 \
  X(instantiate, cuGraphInstantiateWithFlags, (void**, void*, std::uint64_t))                                          \
  X(exec_destroy, cuGraphExecDestroy, (void*))                                                                         \
  X(exec_set_kernel, cuGraphExecKernelNodeSetParams_v2, (void*, void*, const cuda::KernelNodeParams*))                 \
  X(exec_set_child, cuGraphExecChildGraphNodeSetParams, (void*, void*, void*))                                         \
  X(exec_upload, cuGraphUpload, (void*, void*))                                                                        \
  X(exec_launch, cuGraphLaunch, (void*, void*))
// clang-format on

/// A GPU driver as a table of functions with CUDA's meanings. The rest of the back end knows no vendor but through it.
struct Driver {
#define INGOT_MEMBER(name, symbol, parameters) cuda::Result(*name) parameters = nullptr; // NOLINT(*-macro-parentheses)
  INGOT_DRIVER_FUNCTIONS(INGOT_MEMBER)
#undef INGOT_MEMBER

  /// Throws Fault::device for a failure to do `what`, and says so when the context can't be used again.
  void check(cuda::Result result, std::string_view what, std::string_view name = {}) const {
    if (result != cuda::kSuccess) [[unlikely]] {
      raise(result, what, name);
    }
  }

private:
  [[noreturn]] void raise(cuda::Result result, std::string_view what, std::string_view name) const;
};

/// Opens and initialises libcuda.so.1, of CUDA 12.4 or later. Throws Fault::device.
Driver open_cuda_driver();

} // namespace ingot::device

// A stand-in for libamdhip64 with two MI300Xs. It is compiled against HIP's own header, and works through the fake CUDA
// driver. The tests' own kernels run; any other is only recorded, as a line of JSON in the file INGOT_FAKE_HIP_LOG.

#if __has_include(<hip/hip_runtime_api.h>)

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include <elf.h>

#include <bit>
#include <cstring>
#include <fstream>

#include "device/gpu/code_object.hpp"
#include "device/gpu/driver.hpp"
#include "fake_cuda/machine.hpp"

using namespace ingot::fake;

#define DECLARE(name, symbol, parameters) extern "C" int symbol parameters;
INGOT_DRIVER_FUNCTIONS(DECLARE)

namespace {

thread_local hipError_t last_error = hipSuccess;

struct Module {
  std::span<const std::byte> image; ///< valid only until its function has been found
  void* fake = nullptr;             ///< null for a real code object
  void* function = nullptr;
  std::string name;
  std::vector<std::size_t> parameters;
};

/// Runs `body` on the thread's current device, which at first is the first.
template <class Body> hipError_t run(Body body) {
  if (contexts().empty()) {
    contexts().push_back(std::bit_cast<void*>(std::int64_t{1}));
  }
  const auto result = static_cast<hipError_t>(body());
  last_error = result != hipSuccess ? result : last_error;
  return result;
}

template <class Handle> void** out(Handle* handle) { return reinterpret_cast<void**>(handle); }

Module& module_of(void* handle) { return *static_cast<Module*>(handle); }

void record(const Module& kernel, const cuda::LaunchConfig& config, void** parameters) {
  const char* path = std::getenv("INGOT_FAKE_HIP_LOG"); // NOLINT(concurrency-mt-unsafe)
  std::ofstream log(path != nullptr ? path : "", std::ios::app);
  log << R"({"name": ")" << kernel.name << R"(", "grid": [)" << config.grid[0] << ", " << config.grid[1] << ", "
      << config.grid[2] << R"(], "threads": )" << config.block[0] << R"(, "shared": )" << config.shared
      << R"(, "args": [)";
  for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
    std::uint64_t word = 0;
    std::memcpy(&word, parameters[i], std::min(kernel.parameters[i], sizeof(word)));
    log << (i == 0 ? "" : ", ") << R"({"value": )" << word << R"(, "on_device": )"
        << machine().on_device(std::bit_cast<void*>(word)) << "}";
  }
  log << "]}\n";
}

hipError_t launch(const char* name, hipFunction_t function, const cuda::LaunchConfig& config, void** parameters) {
  return run([&] {
    return enter(name, [&] {
      const Module& kernel = module_of(function);
      if (std::uint64_t{config.grid[0]} * config.block[0] > UINT32_MAX) {
        return kInvalidValue;
      }
      return kernel.fake != nullptr ? cuLaunchKernelEx(&config, kernel.function, parameters, nullptr)
                                    : (record(kernel, config, parameters), 0);
    });
  });
}

/// Adds what `enqueue` would put on a stream as a node with at most one parent.
template <class Enqueue>
hipError_t add_node(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* parents, size_t count,
                    Enqueue enqueue) {
  Stream scratch{.capture = std::make_shared<Graph>()};
  const hipError_t result = enqueue(reinterpret_cast<hipStream_t>(&scratch));
  Graph& nodes = *reinterpret_cast<Graph*>(graph);
  Node& added = nodes.emplace_back(scratch.capture->empty() ? Node{[] {}} : scratch.capture->back());
  if (count != 0) {
    added.parents = {std::bit_cast<std::size_t>(*parents) - 1};
  }
  *node = std::bit_cast<hipGraphNode_t>(nodes.size());
  return result;
}

} // namespace

// clang-format off
#define FORWARD(function, parameters, call) hipError_t function parameters { return run([&] { return call; }); }
FORWARD(hipInit, (unsigned flags), cuInit(flags))
FORWARD(hipDrvGetErrorName, (hipError_t error, const char** text), cuGetErrorName(error, text))
FORWARD(hipDrvGetErrorString, (hipError_t error, const char** text), cuGetErrorString(error, text))
FORWARD(hipGetDeviceCount, (int* count), cuDeviceGetCount(count))
FORWARD(hipDeviceGet, (hipDevice_t* device, int index), cuDeviceGet(device, index))
FORWARD(hipGetDevice, (int* index), (*index = static_cast<int>(std::bit_cast<std::int64_t>(contexts().back())) - 1, 0))
FORWARD(hipSetDevice, (int index), (contexts().back() = std::bit_cast<void*>(std::int64_t{index} + 1), 0))
FORWARD(hipMalloc, (void** data, size_t bytes), cuMemAlloc_v2(data, bytes))
FORWARD(hipFree, (void* data), cuMemFree_v2(data))
FORWARD(hipHostMalloc, (void** data, size_t bytes, unsigned flags), cuMemHostAlloc(data, bytes, flags))
FORWARD(hipHostFree, (void* data), cuMemFreeHost(data))
FORWARD(hipMemcpyAsync, (void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream),
        kind == hipMemcpyDefault ? cuMemcpyAsync(to, from, bytes, stream) : kInvalidValue)
FORWARD(hipStreamCreateWithFlags, (hipStream_t* stream, unsigned flags), cuStreamCreate(out(stream), flags))
FORWARD(hipStreamDestroy, (hipStream_t stream), cuStreamDestroy_v2(stream))
FORWARD(hipStreamSynchronize, (hipStream_t stream), cuStreamSynchronize(stream))
FORWARD(hipStreamWaitEvent, (hipStream_t stream, hipEvent_t event, unsigned flags),
        cuStreamWaitEvent(stream, event, flags))
FORWARD(hipStreamGetId, (hipStream_t stream, unsigned long long* id),
        cuStreamGetId(stream, reinterpret_cast<std::uint64_t*>(id)))
FORWARD(hipStreamGetCaptureInfo_v2, (hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id,
                                     hipGraph_t* graph, const hipGraphNode_t**, size_t*),
        cuStreamGetCaptureInfo_v3(stream, reinterpret_cast<int*>(status), reinterpret_cast<std::uint64_t*>(id),
                                  out(graph), nullptr, nullptr, nullptr))
FORWARD(hipStreamBeginCapture, (hipStream_t stream, hipStreamCaptureMode mode), cuStreamBeginCapture_v2(stream, mode))
FORWARD(hipStreamEndCapture, (hipStream_t stream, hipGraph_t* graph), cuStreamEndCapture(stream, out(graph)))
FORWARD(hipThreadExchangeStreamCaptureMode, (hipStreamCaptureMode* mode),
        cuThreadExchangeStreamCaptureMode(reinterpret_cast<int*>(mode)))
FORWARD(hipUserObjectCreate, (hipUserObject_t* object, void* user, hipHostFn_t end, unsigned count, unsigned flags),
        cuUserObjectCreate(out(object), user, end, count, flags))
FORWARD(hipUserObjectRelease, (hipUserObject_t object, unsigned count), cuUserObjectRelease(object, count))
FORWARD(hipGraphRetainUserObject, (hipGraph_t graph, hipUserObject_t object, unsigned count, unsigned flags),
        cuGraphRetainUserObject(graph, object, count, flags))
FORWARD(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks, hipFunction_t, int, size_t),
        (*blocks = kBlocksPerProcessor, 0))
FORWARD(hipGraphCreate, (hipGraph_t* graph, unsigned flags), cuGraphCreate(out(graph), flags))
FORWARD(hipEventCreateWithFlags, (hipEvent_t* event, unsigned flags), cuEventCreate(out(event), flags))
FORWARD(hipEventDestroy, (hipEvent_t event), cuEventDestroy_v2(event))
FORWARD(hipEventRecord, (hipEvent_t event, hipStream_t stream), cuEventRecord(event, stream))
FORWARD(hipEventQuery, (hipEvent_t event), cuEventQuery(event))
FORWARD(hipEventSynchronize, (hipEvent_t event), cuEventSynchronize(event))
FORWARD(hipEventElapsedTime, (float* time, hipEvent_t start, hipEvent_t end), cuEventElapsedTime(time, start, end))
FORWARD(hipLaunchHostFunc, (hipStream_t stream, hipHostFn_t function, void* user),
        cuLaunchHostFunc(stream, function, user))
FORWARD(hipFuncGetAttribute, (int* value, hipFunction_attribute which, hipFunction_t),
        (*value = which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0))
FORWARD(hipGraphDestroy, (hipGraph_t graph), cuGraphDestroy(graph))
FORWARD(hipGraphDebugDotPrint, (hipGraph_t graph, const char* path, unsigned flags),
        cuGraphDebugDotPrint(graph, path, flags))
FORWARD(hipGraphInstantiateWithFlags, (hipGraphExec_t* exec, hipGraph_t graph, unsigned long long flags),
        cuGraphInstantiateWithFlags(out(exec), graph, flags))
FORWARD(hipGraphExecDestroy, (hipGraphExec_t exec), cuGraphExecDestroy(exec))
FORWARD(hipGraphLaunch, (hipGraphExec_t exec, hipStream_t stream), cuGraphLaunch(exec, stream))
// clang-format on

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int /*device*/) {
  *properties = {};
  std::strcpy(properties->name, "Fake MI300X");
  std::strcpy(properties->gcnArchName, "gfx942:sramecc+:xnack-");
  properties->totalGlobalMem = 1U << 30U;
  properties->sharedMemPerBlock = 65536;
  properties->warpSize = 64;
  properties->maxThreadsPerBlock = 1024;
  properties->multiProcessorCount = 304;
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  return run([&] {
    return enter("hipMemsetAsync",
                 [&] { return machine().stream(stream).enqueue([=] { std::memset(to, value, bytes); }), 0; });
  });
}

hipError_t hipMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                            hipMemcpyKind /*kind*/, hipStream_t stream) {
  const auto copy = [=] {
    for (std::size_t row = 0; row < height; ++row) {
      std::memcpy(static_cast<char*>(to) + (row * to_pitch), static_cast<const char*>(from) + (row * from_pitch),
                  width);
    }
  };
  return run([&] {
    return enter("hipMemcpy2DAsync", [&] {
      const bool valid = width <= std::min(to_pitch, from_pitch) && std::max(to_pitch, from_pitch) <= INT32_MAX;
      return valid ? (machine().stream(stream).enqueue(copy), 0) : int{hipErrorInvalidPitchValue};
    });
  });
}

// A real code object ends with its section headers. The tests' own have none, and their entry is the offset of some
// PTX.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  const auto& file = *static_cast<const Elf64_Ehdr*>(image);
  const std::size_t size = file.e_shnum != 0 ? file.e_shoff + (file.e_shnum * sizeof(Elf64_Shdr)) : file.e_entry;
  return run([&] {
    return enter("hipModuleLoadData", [&] {
      Module loaded{{static_cast<const std::byte*>(image), size}};
      const int result = file.e_shnum != 0 ? 0 : cuModuleLoadData(&loaded.fake, loaded.image.data() + size);
      return result != 0 ? result : create(out(module), std::move(loaded));
    });
  });
}

hipError_t hipModuleUnload(hipModule_t module) {
  return run([&] {
    return enter("hipModuleUnload", [&] {
      return (module_of(module).fake != nullptr ? cuModuleUnload(module_of(module).fake) : 0) + destroy<Module>(module);
    });
  });
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  Module& kernel = module_of(module);
  kernel.name = name;
  kernel.parameters = ingot::device::read_code_object(kernel.image, name).parameters;
  *out(function) = module;
  return run([&] {
    if (kernel.fake == nullptr) {
      return 0;
    }
    const int result = cuModuleGetFunction(&kernel.function, kernel.fake, name);
    return result != 0 ? result : cuFuncSetAttribute(kernel.function, cuda::kFunctionMaxDynamicSharedSizeBytes, 65536);
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned width,
                                 unsigned height, unsigned depth, unsigned shared, hipStream_t stream,
                                 void** parameters, void** /*extra*/) {
  return launch(__func__, function, {{x, y, z}, {width, height, depth}, shared, stream}, parameters);
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned width,
                                            unsigned height, unsigned depth, unsigned shared, hipStream_t stream,
                                            void** parameters) {
  return launch(__func__, function, {{x, y, z}, {width, height, depth}, shared, stream}, parameters);
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* found, const void* address) {
  *found = {};
  void* answer = &found->type;
  return run([&] { return cuPointerGetAttributes(1, &cuda::kPointerMemoryType, &answer, address); });
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* parents, size_t count,
                                 const hipKernelNodeParams* p) {
  return add_node(node, graph, parents, count, [&](hipStream_t stream) {
    return launch("hipGraphAddKernelNode", static_cast<hipFunction_t>(p->func),
                  {{p->gridDim.x, p->gridDim.y, p->gridDim.z},
                   {p->blockDim.x, p->blockDim.y, p->blockDim.z},
                   p->sharedMemBytes,
                   stream},
                  p->kernelParams);
  });
}

hipError_t hipGraphAddMemsetNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* parents, size_t count,
                                 const hipMemsetParams* p) {
  return add_node(node, graph, parents, count, [&](hipStream_t stream) {
    return hipMemsetAsync(p->dst, static_cast<int>(p->value), p->width * p->height * p->elementSize, stream);
  });
}

hipError_t hipGraphAddMemcpyNode1D(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* parents, size_t count,
                                   void* to, const void* from, size_t bytes, hipMemcpyKind kind) {
  return add_node(node, graph, parents, count,
                  [&](hipStream_t stream) { return hipMemcpyAsync(to, from, bytes, kind, stream); });
}

#endif

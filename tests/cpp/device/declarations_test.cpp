// Compares our declarations of the driver, of cuBLASLt and of cuDNN with NVIDIA's.

#include <gtest/gtest.h>

#if __has_include(<cublasLt.h>) && __has_include(<cuda.h>)
#include <cublasLt.h>
#include <cuda.h>
#if __has_include(<cudnn.h>)
#include <cudnn.h>
#endif
#endif

#include "device/gpu/driver.hpp"
#include "library/cublaslt_api.hpp"
#include "library/cudnn_api.hpp"

namespace ingot {
namespace {

#if defined(CUDA_VERSION) && CUDA_VERSION >= 13000

namespace cuda = device::cuda;
namespace lt = library::lt;

/// How a parameter is passed: its size, or 0 for what would not go in an integer register.
template <class Type> std::size_t width() {
  return std::is_floating_point_v<Type> || std::is_class_v<Type> ? 0 : sizeof(Type);
}

template <class Result, class... Parameters> std::vector<std::size_t> widths(Result (* /*function*/)(Parameters...)) {
  return {width<Result>(), width<Parameters>()...};
}

TEST(Declarations, FunctionsTakeWhatWeGive) {
#define COMPARE(name, symbol, parameters) EXPECT_EQ(widths(table.name), widths(decltype(&symbol){})) << #symbol;
  {
    const device::Driver table;
    INGOT_DRIVER_FUNCTIONS(COMPARE)
  }
  const lt::Api table;
  INGOT_CUBLASLT_FUNCTIONS(COMPARE)
}

TEST(Declarations, CudnnMatchesItsHeader) {
#ifdef CUDNN_VERSION
  const library::dnn::Api table;
  INGOT_CUDNN_FUNCTIONS(COMPARE)
#define CONSTANT(name, theirs, value) static_assert(library::dnn::name == CUDNN_##theirs);
  INGOT_CUDNN_CONSTANTS(CONSTANT)
#else
  GTEST_SKIP() << "needs the header of cuDNN";
#endif
}

#define SAME(Ours, ours, Theirs, theirs)                                                                               \
  EXPECT_EQ(std::pair(sizeof(Ours), offsetof(Ours, ours)), std::pair(sizeof(Theirs), offsetof(Theirs, theirs)))

TEST(Declarations, StructsHaveTheSameLayout) {
  SAME(cuda::ConditionalNodeParams, condition, CUgraphNodeParams, conditional.handle);
  SAME(cuda::ConditionalNodeParams, type, CUgraphNodeParams, conditional.type);
  SAME(cuda::ConditionalNodeParams, size, CUgraphNodeParams, conditional.size);
  SAME(cuda::ConditionalNodeParams, bodies, CUgraphNodeParams, conditional.phGraph_out);
  SAME(cuda::ConditionalNodeParams, context, CUgraphNodeParams, conditional.ctx);
  SAME(cuda::KernelNodeParams, grid, CUDA_KERNEL_NODE_PARAMS, gridDimX);
  SAME(cuda::KernelNodeParams, block, CUDA_KERNEL_NODE_PARAMS, blockDimX);
  SAME(cuda::KernelNodeParams, shared, CUDA_KERNEL_NODE_PARAMS, sharedMemBytes);
  SAME(cuda::KernelNodeParams, parameters, CUDA_KERNEL_NODE_PARAMS, kernelParams);
  SAME(cuda::LaunchAttribute, value, CUlaunchAttribute, value);
  SAME(cuda::LaunchConfig, shared, CUlaunchConfig, sharedMemBytes);
  SAME(cuda::LaunchConfig, stream, CUlaunchConfig, hStream);
  SAME(cuda::LaunchConfig, attributes, CUlaunchConfig, attrs);
  SAME(cuda::LaunchConfig, attribute_count, CUlaunchConfig, numAttrs);
  SAME(cuda::EdgeData, type, CUgraphEdgeData, type);
  SAME(cuda::Location, id, CUmemLocation, id);
  SAME(cuda::AllocationProperties, location, CUmemAllocationProp, location);
  SAME(cuda::AccessDescription, flags, CUmemAccessDesc, flags);
  SAME(lt::Heuristic, status, cublasLtMatmulHeuristicResult_t, state);
}

TEST(Declarations, ConstantsHaveTheSameValues) {
  const std::vector<std::pair<std::int64_t, std::int64_t>> pairs{
      {cuda::kErrorOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY},
      {cuda::kErrorAssert, CUDA_ERROR_ASSERT},
      {cuda::kPinnedPortable, CU_MEMHOSTALLOC_PORTABLE},
      {cuda::kErrorNotReady, CUDA_ERROR_NOT_READY},
      {cuda::kDeviceMaxThreadsPerBlock, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK},
      {cuda::kDeviceMultiprocessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
      {cuda::kDeviceComputeCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
      {cuda::kDeviceComputeCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
      {cuda::kDeviceMaxSharedMemoryOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
      {cuda::kDeviceVirtualMemory, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED},
      {cuda::kDeviceHostPageTables, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES},
      {cuda::kPointerMemoryType, CU_POINTER_ATTRIBUTE_MEMORY_TYPE},
      {cuda::kObjectNoDestructorSync, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC},
      {cuda::kFunctionMaxThreadsPerBlock, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK},
      {cuda::kFunctionSharedSizeBytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES},
      {cuda::kFunctionMaxDynamicSharedSizeBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES},
      {cuda::kFunctionNonPortableClusterSizeAllowed, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED},
      {cuda::kLaunchCooperative, CU_LAUNCH_ATTRIBUTE_COOPERATIVE},
      {cuda::kLaunchDeviceUpdatable, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE},
      {sizeof(cuda::DeviceUpdatable), sizeof(CUlaunchAttributeValue)},
      {offsetof(cuda::DeviceUpdatable, node), offsetof(CUlaunchAttributeValue, deviceUpdatableKernelNode.devNode)},
      {cuda::kLaunchClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION},
      {cuda::kLaunchProgrammaticStreamSerialization, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION},
      {cuda::kNodeConditional, CU_GRAPH_NODE_TYPE_CONDITIONAL},
      {cuda::kConditionIf, CU_GRAPH_COND_TYPE_IF},
      {cuda::kConditionWhile, CU_GRAPH_COND_TYPE_WHILE},
      {cuda::kStreamNonBlocking, CU_STREAM_NON_BLOCKING},
      {cuda::kStreamLegacy, reinterpret_cast<std::int64_t>(CU_STREAM_LEGACY)},
      {cuda::kEventDisableTiming, CU_EVENT_DISABLE_TIMING},
      {cuda::kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED},
      {cuda::kCaptureStatusNone, CU_STREAM_CAPTURE_STATUS_NONE},
      {cuda::kDotVerbose, CU_GRAPH_DEBUG_DOT_FLAGS_VERBOSE},
      {cuda::kTensorMapL2Promotion128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B},
      {cuda::kProgrammaticEdge.from_port, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC},
      {cuda::kProgrammaticEdge.type, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC},
      {cuda::Location().type, CU_MEM_LOCATION_TYPE_DEVICE},
      {cuda::AllocationProperties().type, CU_MEM_ALLOCATION_TYPE_PINNED},
      {cuda::AccessDescription().flags, CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
      {lt::kFloat16, CUDA_R_16F},
      {lt::kBFloat16, CUDA_R_16BF},
      {lt::kFloat32, CUDA_R_32F},
      {lt::kFloat64, CUDA_R_64F},
      {lt::kCompute32, CUBLAS_COMPUTE_32F},
      {lt::kCompute64, CUBLAS_COMPUTE_64F},
      {lt::kComputeTf32, CUBLAS_COMPUTE_32F_FAST_TF32},
      {lt::kLayoutBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT},
      {lt::kLayoutBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET},
      {lt::kDescTransposeA, CUBLASLT_MATMUL_DESC_TRANSA},
      {lt::kDescTransposeB, CUBLASLT_MATMUL_DESC_TRANSB},
      {lt::kDescEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE},
      {lt::kDescBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER},
      {lt::kEpilogueDefault, CUBLASLT_EPILOGUE_DEFAULT},
      {lt::kEpilogueRelu | lt::kEpilogueBias, CUBLASLT_EPILOGUE_RELU_BIAS},
      {lt::kEpilogueBias, CUBLASLT_EPILOGUE_BIAS},
      {lt::kPreferMaxWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES},
      {lt::kPreferReductionSchemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK},
      {lt::kPreferAlignmentA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES},
      {lt::kPreferAlignmentA + 3, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES},
      {lt::kReduceInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}};
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    EXPECT_EQ(pairs[i].first, pairs[i].second) << "pair " << i;
  }
}

#else

TEST(Declarations, MatchTheHeaders) { GTEST_SKIP() << "needs the headers of CUDA 13"; }

#endif

} // namespace
} // namespace ingot

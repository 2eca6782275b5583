// Compares our declarations of HIP with AMD's, and the constants that the back end shares between the vendors.
// It is a program of its own, since the two vendors' headers can't be compiled together.

#include <gtest/gtest.h>

#ifdef __HIP_PLATFORM_AMD__
// Leaves out the C++ overloads of hipMalloc and hipHostMalloc.
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
#endif

#include "device/gpu/hip_driver.hpp"

namespace ingot {
namespace {

#ifdef __HIP_PLATFORM_AMD__

namespace cuda = device::cuda;
namespace hip = device::hip;

/// How a parameter is passed: a pointer as 0, and an integer as its size.
template <class Type> int passed_as() {
  return std::is_pointer_v<Type>                            ? 0
         : std::is_integral_v<Type> || std::is_enum_v<Type> ? static_cast<int>(sizeof(Type))
                                                            : -1;
}

template <class Result, class... Parameters> std::vector<int> signature(Result (* /*function*/)(Parameters...)) {
  return {passed_as<Result>(), passed_as<Parameters>()...};
}

TEST(HipDeclarations, FunctionsTakeWhatWeGive) {
#define COMPARE(name, symbol, ...) EXPECT_EQ(signature(table.name), signature(decltype(&symbol){})) << #symbol;
  {
    const device::Driver table;
    INGOT_HIP_SAME_FUNCTIONS(COMPARE)
  }
  const hip::Api table;
  INGOT_HIP_OWN_FUNCTIONS(COMPARE)
}

#define SAME(ours, theirs)                                                                                             \
  EXPECT_EQ(std::pair(sizeof(hip::Properties::ours), offsetof(hip::Properties, ours)),                                 \
            std::pair(sizeof(hipDeviceProp_tR0600::theirs), offsetof(hipDeviceProp_tR0600, theirs)))

TEST(HipDeclarations, PropertiesHaveTheSameLayout) {
  EXPECT_EQ(sizeof(hip::Properties), sizeof(hipDeviceProp_tR0600));
  SAME(name, name);
  SAME(total_memory, totalGlobalMem);
  SAME(shared_memory, sharedMemPerBlock);
  SAME(wave_size, warpSize);
  SAME(max_threads, maxThreadsPerBlock);
  SAME(processors, multiProcessorCount);
  SAME(architecture, gcnArchName);
}

#define SAME_IN(Ours, ours, Theirs, theirs)                                                                            \
  EXPECT_EQ(std::pair(sizeof(Ours), offsetof(Ours, ours)), std::pair(sizeof(Theirs), offsetof(Theirs, theirs)))

TEST(HipDeclarations, StructsHaveTheSameLayout) {
  SAME_IN(hip::PointerAttributes, type, hipPointerAttribute_t, type);
  SAME_IN(hip::KernelNode, function, hipKernelNodeParams, func);
  SAME_IN(hip::KernelNode, grid, hipKernelNodeParams, gridDim);
  SAME_IN(hip::KernelNode, parameters, hipKernelNodeParams, kernelParams);
  SAME_IN(hip::KernelNode, shared, hipKernelNodeParams, sharedMemBytes);
  SAME_IN(hip::FillNode, item, hipMemsetParams, elementSize);
  SAME_IN(hip::FillNode, rows, hipMemsetParams, height);
  SAME_IN(hip::FillNode, value, hipMemsetParams, value);
  SAME_IN(hip::FillNode, width, hipMemsetParams, width);
}

TEST(HipDeclarations, ConstantsHaveCudasValues) {
  EXPECT_EQ(0, hipMemoryTypeUnregistered);
  EXPECT_EQ(cuda::kObjectNoDestructorSync, hipUserObjectNoDestructorSync);
  EXPECT_EQ(cuda::kSuccess, hipSuccess);
  EXPECT_EQ(cuda::kErrorOutOfMemory, hipErrorOutOfMemory);
  EXPECT_EQ(cuda::kErrorNotReady, hipErrorNotReady);
  EXPECT_EQ(cuda::kErrorAssert, hipErrorAssert);
  EXPECT_EQ(cuda::kFunctionMaxThreadsPerBlock, HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  EXPECT_EQ(cuda::kFunctionSharedSizeBytes, HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  EXPECT_EQ(cuda::kPinnedPortable, hipHostMallocPortable);
  EXPECT_EQ(cuda::kStreamNonBlocking, hipStreamNonBlocking);
  EXPECT_EQ(cuda::kStreamLegacy, device::to_word(hipStreamLegacy));
  EXPECT_EQ(cuda::kEventDisableTiming, hipEventDisableTiming);
  EXPECT_EQ(cuda::kCaptureModeRelaxed, hipStreamCaptureModeRelaxed);
  EXPECT_EQ(cuda::kCaptureStatusNone, hipStreamCaptureStatusNone);
  EXPECT_EQ(cuda::kDotVerbose, hipGraphDebugDotFlagsVerbose);
  EXPECT_EQ(hip::kCopyDefault, hipMemcpyDefault);
}

#else

TEST(HipDeclarations, MatchTheHeaders) { GTEST_SKIP() << "needs HIP's headers"; }

#endif

} // namespace
} // namespace ingot

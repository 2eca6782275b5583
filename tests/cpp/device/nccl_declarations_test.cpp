// Compares our declarations of NCCL with NVIDIA's.

#include <gtest/gtest.h>

#if __has_include(<nccl.h>) && __has_include(<cuda_runtime.h>)
#include <nccl.h>
#endif

#include "library/nccl_api.hpp"

namespace ingot {
namespace {

#ifdef NCCL_VERSION_CODE

namespace nccl = library::nccl;

/// How each is passed: its size, and whether it is a pointer.
template <class Result, class... Parameters> auto passing(Result (* /*function*/)(Parameters...)) {
  return std::vector{std::pair{sizeof(Result), std::is_pointer_v<Result>},
                     std::pair{sizeof(Parameters), std::is_pointer_v<Parameters>}...};
}

TEST(NcclDeclarations, FunctionsTakeWhatWeGive) {
  const nccl::Api table;
#define COMPARE_NCCL(name, symbol, parameters) EXPECT_EQ(passing(table.name), passing(decltype(&symbol){})) << #symbol;
  INGOT_NCCL_FUNCTIONS(COMPARE_NCCL)
  COMPARE_NCCL(error_string, ncclGetErrorString, )
  COMPARE_NCCL(last_error, ncclGetLastError, )
}

TEST(NcclDeclarations, OurConfigIsTheStartOfTheirs) {
  const nccl::Config ours;
  const ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  EXPECT_EQ(ours.magic, theirs.magic);
  EXPECT_EQ(ours.version, NCCL_VERSION(2, 17, 0));
  EXPECT_EQ(ours.cluster_size, theirs.cgaClusterSize);
  EXPECT_EQ(offsetof(nccl::Config, version), offsetof(ncclConfig_t, version));
  EXPECT_EQ(offsetof(nccl::Config, blocking), offsetof(ncclConfig_t, blocking));
  EXPECT_EQ(offsetof(nccl::Config, network), offsetof(ncclConfig_t, netName));
  EXPECT_EQ(sizeof(ours), offsetof(ncclConfig_t, splitShare));
}

TEST(NcclDeclarations, ConstantsHaveTheSameValues) {
  const std::vector<std::pair<int, int>> pairs{{nccl::kSuccess, ncclSuccess},
                                               {nccl::kInProgress, ncclInProgress},
                                               {nccl::kInt8, ncclInt8},
                                               {nccl::kUint8, ncclUint8},
                                               {nccl::kInt32, ncclInt32},
                                               {nccl::kUint32, ncclUint32},
                                               {nccl::kInt64, ncclInt64},
                                               {nccl::kUint64, ncclUint64},
                                               {nccl::kFloat16, ncclFloat16},
                                               {nccl::kFloat32, ncclFloat32},
                                               {nccl::kFloat64, ncclFloat64},
                                               {nccl::kBFloat16, ncclBfloat16},
                                               {nccl::kSum, ncclSum},
                                               {nccl::kProduct, ncclProd},
                                               {nccl::kMax, ncclMax},
                                               {nccl::kMin, ncclMin},
                                               {nccl::kAverage, ncclAvg},
                                               {nccl::kScalarOnDevice, ncclScalarDevice},
                                               {nccl::kScalarOnHost, ncclScalarHostImmediate}};
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    EXPECT_EQ(pairs[i].first, pairs[i].second) << "pair " << i;
  }
}

#else

TEST(NcclDeclarations, MatchTheHeader) { GTEST_SKIP() << "needs nccl.h and CUDA's headers"; }

#endif

} // namespace
} // namespace ingot

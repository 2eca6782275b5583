// The real cuDNN, with no GPU: it is told of an H100, and builds its kernels for our graphs. None of them is run.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <bit>
#include <string>
#include <string_view>

#include "library/cudnn_plan.hpp"

namespace ingot::library::dnn {
namespace {

constexpr std::string_view kH100 = R"({"deviceVer": 900, "driverVer": 13000, "deviceName": "H100", "cudaDeviceId": 0,
  "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132, "warpSize": 32,
  "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32, "maxBlockSize": [1024, 1024, 64],
  "maxGridSize": [2147483647, 65535, 65535], "regsPerBlock": 65536, "maxRegistersPerSM": 65536,
  "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024,
  "l2CacheSize": 52428800, "totalGlobalMem": 85000000000, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000})";

class CudnnPlans : public testing::Test {
protected:
  void SetUp() override {
    if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr || api() == nullptr) {
      GTEST_SKIP() << "needs cuDNN, and a driver for it to load kernels into";
    }
    card = std::make_unique<Descriptor>(*api(), kCard);
    if (!card->set_all(kCardJson, kTypeChar, std::span(kH100)).finalize()) {
      GTEST_SKIP() << "this cuDNN describes a card in other terms";
    }
    planner = std::make_unique<Planner>(*api(), nullptr, card.get());
  }

  std::unique_ptr<Descriptor> card;
  std::unique_ptr<Planner> planner;
};

CudnnShape attention(std::int64_t length, std::int64_t width, bool causal) {
  const CudnnTensor heads{{1, 16, length, width}, {length * 16 * width, width, 16 * width, 1}, 16};
  return {.dtype = DType::bfloat16,
          .tensors = {heads, heads, heads, heads},
          .causal = causal,
          .scale = std::bit_cast<std::uint32_t>(0.125F)};
}

/// The plan as JSON, which holds its kernel and how that is launched.
std::string json_of(const std::optional<Plan>& plan) {
  constexpr int kPlanJson = 405;
  std::string text(std::size_t{1} << 22, '\0');
  std::int64_t count = 0;
  if (!plan || api()->get(plan->descriptor, kPlanJson, kTypeChar, std::ssize(text), &count, text.data()) != 0) {
    ADD_FAILURE() << "cuDNN has no engine";
  }
  return text.substr(0, count);
}

TEST_F(CudnnPlans, AttentionsPlanDoesNotDependOnEarlierOnes) {
  const std::optional<Plan> first = planner->plan(attention(4096, 64, true));
  const std::string second = json_of(planner->plan(attention(3001, 64, true)));
  EXPECT_TRUE(second != json_of(first));
  EXPECT_TRUE(second == json_of(Planner(*api(), nullptr, card.get()).plan(attention(3001, 64, true))));
  EXPECT_TRUE(planner->plan(attention(512, 64, false)));
  EXPECT_FALSE(planner->plan(attention(512, 13, true)));
}

TEST_F(CudnnPlans, ConvolutionHasAnEngineWithAndWithoutABias) {
  const CudnnTensor image{{32, 64, 56, 56}, {64L * 56 * 56, 1, 64L * 56, 64}, 16};
  CudnnShape shape{.kind = CudnnCall::Kind::convolution,
                   .tensors = {image, CudnnTensor{{64, 64, 3, 3}, {576, 1, 192, 64}, 16}, {}, image},
                   .stride = {1, 1},
                   .padding = {1, 1},
                   .dilation = {1, 1}};
  EXPECT_TRUE(planner->plan(shape));
  shape.tensors[2] = {{1, 64, 1, 1}, {64, 1, 64, 64}, 16};
  EXPECT_TRUE(planner->plan(shape));
  shape.padding = {0, 0};
  EXPECT_FALSE(planner->plan(shape)) << "the result would have other sizes";
}

} // namespace
} // namespace ingot::library::dnn

// A call is done with the caller's host memory when it returns, although a stream reads pinned memory late.

#include "runtime/captured.hpp"

namespace ingot::test {
namespace {

TEST_F(Gpu, PinnedMemoryMayBeReusedOnceTheCallHasReturned) {
  const Model model = load(chain(4, {kCombine}, true));
  const Stream stream(device);
  const PinnedMemory pinned(device, 4000);
  const Sizes sizes{1000};
  for (ingot_stream on : {stream.get(), ingot_stream{}}) {
    std::array<Results, 4> results;
    std::vector<Ints> batches;
    for (int round = 0; round < 2; ++round) { // The first allocates, which may wait for the GPU.
      batches.clear();
      keep_busy(on);
      for (Results& one : results) {
        std::ranges::copy(batches.emplace_back(random(1000)), static_cast<std::int32_t*>(pinned.data()));
        model.call(0, std::array{tensor_value(pinned.data(), host, int32, sizes)}, one, {.stream = on});
      }
      if (const fake::Control* fake = fake_control("libcuda.so.1")) {
        EXPECT_GT(fake->queued, 0) << "the call waited for its kernels too";
      }
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      EXPECT_EQ(ints(results[i], 0, on), chained(batches[i], 4)) << i;
    }
  }
}

TEST_F(Gpu, APinnedInputIsReadAfterEarlierWorkHasWrittenIt) {
  const Model model = load(chain(2, {kCombine}, true));
  const Stream stream(device);
  const Ints values = random(100);
  const Tensor source(device, values);
  const PinnedMemory pinned(device, 400);
  const Sizes sizes{100};
  keep_busy(stream.get());
  check(ingot_memory_copy_async(device, pinned.data(), source.get().data, 400, stream.get()));
  EXPECT_EQ(ints(call(model, {tensor_value(pinned.data(), host, int32, sizes)}, {.stream = stream.get()})),
            chained(values, 2));
}

TEST_F(Gpu, ACallThatFailsIsDoneWithPinnedMemoryToo) {
  fake::Control* fake = fake_control("libcuda.so.1");
  if (fake == nullptr) {
    GTEST_SKIP() << "needs the fake driver";
  }
  const Model model = load(chain(4, {kCombine}, true));
  const PinnedMemory pinned(device, 32);
  const Sizes sizes{8};
  Results results;
  const auto once = [&] { model.call(0, std::array{tensor_value(pinned.data(), host, int32, sizes)}, results); };
  once();
  fake->fail("cuGraphLaunch", 2);
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"out of memory"}, once));
  EXPECT_EQ(fake->queued, 0);
}

} // namespace
} // namespace ingot::test

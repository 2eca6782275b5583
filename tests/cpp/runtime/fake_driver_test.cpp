// What only the fake driver can show: its two GPUs, its record of calls, and faults on demand.

#include <condition_variable>
#include <future>
#include <set>

#include "device/gpu/driver.hpp"
#include "device/gpu/gpu_device.hpp"
#include "device/registry.hpp"
#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

class FakeDriver : public Gpu {
protected:
  void SetUp() override {
    fake = fake_control("libcuda.so.1");
    if (fake == nullptr) {
      GTEST_SKIP() << "needs the fake driver";
    }
    Gpu::SetUp();
  }

  fake::Control* fake = nullptr;
};

TEST_F(FakeDriver, AWarmCallIsOneGraphLaunch) {
  const Model model = load(chain(30));
  const Tensor input(device, random(9));
  const std::array<ingot_value, 1> inputs{input};
  Results results;
  for (int i = 0; i < 5; ++i) {
    fake->calls.clear();
    model.call(0, inputs, results);
  }
  std::erase(fake->calls, "cuThreadExchangeStreamCaptureMode");
  std::erase_if(fake->calls, [](const std::string& name) { return name.starts_with("cuCtx"); });
  EXPECT_EQ(fake->calls, Texts{"cuGraphLaunch"});
}

TEST_F(FakeDriver, ClearsOneBitOfASmallTensorsMapOnBlackwell) {
  const device::Driver driver = device::open_cuda_driver();
  device::Info card = device::open({device::Kind::cuda, 0}).info();
  TensorMap map;
  map.box = {4, 4};
  map.item = 4;
  const auto cleared = [&](const char* target, std::int64_t rows, std::int64_t columns, std::int64_t stride) {
    card.target = target;
    return ~device::GpuDevice(driver, card).encode({&map, nullptr, {rows, columns}, {stride, 1}}).words[1];
  };
  EXPECT_EQ(cleared("sm_100", 4, 4, 8), 1U << 21U);
  EXPECT_EQ(cleared("sm_120", 128, 255, 256), 1U << 21U);
  EXPECT_EQ(cleared("sm_90", 128, 255, 256), 0U);
  EXPECT_EQ(cleared("sm_100", 128, 256, 256), 0U);
  EXPECT_EQ(cleared("sm_100", 2, 4, 32768), 0U);
  EXPECT_EQ(cleared("sm_100", 1, 4, 32768), 1U << 21U);
  EXPECT_EQ(cleared("sm_100", std::int64_t{1} << 32, 4, std::int64_t{1} << 32), 0U);
}

TEST_F(FakeDriver, ANewSizeIsOneKernelAndOneGraphLaunch) {
  const Model model = load(chain(30));
  Tensor input(device, random(10));
  Results results;
  for (const int size : {10, 7, 9}) {
    const std::array inputs{input.view(0, {size}, {1})};
    fake->calls.clear();
    model.call(0, inputs, results);
  }
  std::erase(fake->calls, "cuThreadExchangeStreamCaptureMode");
  std::erase_if(fake->calls, [](const std::string& name) { return name.starts_with("cuCtx"); });
  EXPECT_EQ(fake->calls, (Texts{"cuLaunchKernelEx", "cuGraphLaunch"}));
}

TEST_F(FakeDriver, OnlyTheFirstCallWaitsForAGraph) {
  std::promise<void> release;
  std::atomic<int> in_calls = 0;
  const Ints values = random(64);
  const Ints expected = chained(values, 60);
  Tensor input(device, values);
  {
    const Model model = load(chain(60));
    const std::array streams{Stream(device), Stream(device)};
    call(model, {input});
    const std::uint64_t builds = model.stats().graph_builds;
    fake->before = [&, caller = std::this_thread::get_id(), held = release.get_future().share()](const auto& name) {
      if (name == "cuGraphCreate" && std::this_thread::get_id() == caller) {
        ++in_calls;
      } else if (name == "cuGraphCreate") {
        held.wait();
      }
    };
    // Work that is still queued gives each stream a context of its own.
    const auto direct_launches = [&] {
      const std::uint64_t before = model.stats().direct_launches;
      for (const int size : {9, 9, 9, 9, 9, 64, 1}) {
        const std::array inputs{input.view(0, {size}, {1})};
        const std::array results{model(inputs, {.stream = streams[0].get()}),
                                 model(inputs, {.stream = streams[1].get()})};
        for (const int each : {0, 1}) {
          EXPECT_EQ(ints(results[each], 0, streams[each].get()), Ints(expected.begin(), expected.begin() + size));
        }
      }
      return model.stats().direct_launches - before;
    };
    EXPECT_NE(direct_launches(), 0);
    EXPECT_EQ(model.stats().graph_builds, builds);
    release.set_value();
    EXPECT_TRUE(eventually([&] { return direct_launches() == 0; }));
  }
  fake->before = nullptr;
  EXPECT_EQ(in_calls, 0);
}

TEST_F(FakeDriver, AGraphThatFailsToBuildBesideTheCallsFailsNoneAndLeaksNothing) {
  const Ints values = random(9);
  const Tensor input(device, values);
  const Tensor other(device, random(4));
  call(load(chain(4)), {input});
  const int handles = fake->handles;
  for (const char* name :
       {"cuGraphCreate", "cuGraphAddKernelNode_v2", "cuGraphInstantiateWithFlags", "cuGraphUpload"}) {
    {
      const Model model = load(chain(4), {.max_graphs = 1});
      call(model, {other});
      fake->fail(name, 2);
      EXPECT_TRUE(eventually([&] {
        EXPECT_EQ(ints(call(model, {input})), chained(values, 4)) << name;
        return model.stats().graph_builds == 2;
      }));
    }
    EXPECT_EQ(fake->failing, "") << name;
    EXPECT_EQ(fake->handles, handles) << name;
  }
}

TEST_F(FakeDriver, ExitWaitsForAGraphThatIsBeingBuilt) {
  const auto leave = [&] {
    static std::atomic<int> stage = 0;
    std::atexit([] { std::_Exit(stage); });
    const Model model = load(chain(4), {.max_graphs = 1});
    const Tensor input(device, random(9));
    call(model, {Tensor(device, random(4))});
    fake->before = [](const std::string& name) {
      if (name == "cuGraphCreate") {
        stage = 1;
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
        stage = 2;
      }
    };
    while (stage == 0) {
      call(model, {input});
    }
    std::exit(0); // NOLINT(concurrency-mt-unsafe)
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(leave(), testing::ExitedWithCode(2), "");
}

TEST_F(FakeDriver, AContextWaitsForItsLastUseOnAnotherStream) {
  const Model model = load(chain(5), {.max_contexts = 1});
  const Stream stream(device);
  const Tensor input(device, random(9));
  const std::array<ingot_value, 1> inputs{input};
  std::array<Results, 2> results;
  for (const auto& [first, second] : {std::pair<void*, void*>{stream.get(), nullptr}, {nullptr, stream.get()}}) {
    model.call(0, inputs, results[0], {.stream = first});
    model.call(0, inputs, results[1], {.stream = second});
    check(ingot_stream_synchronize(device, second));
    EXPECT_EQ(fake->queued, 0);
  }
}

TEST_F(FakeDriver, CallsOnOtherStreamsDoNotWait) {
  const Model model = load(chain(5));
  const std::array streams{Stream(device), Stream(device)};
  const Tensor input(device, random(9));
  const std::array<ingot_value, 1> inputs{input};
  const Results first = model(inputs, {.stream = streams[0].get()});
  const Results second = model(inputs, {.stream = streams[1].get()});
  streams[1].synchronize();
  EXPECT_GT(fake->queued, 0);
}

TEST_F(FakeDriver, UsesAnyGpuAndLeavesTheCurrentOneAlone) {
  PackageBuilder package;
  package.entry("forward", {chain(4)});
  const std::string path = package.write({info.target});
  const device::Driver driver = device::open_cuda_driver();
  const device::Scope scope(device::open({device::Kind::cuda, 0}));
  void* before = nullptr;
  void* after = nullptr;
  driver.context_current(&before);
  const std::array models{Model(path, {.device = "cuda:0"}), Model(path, {.device = "cuda:1"})};
  const Ints values = random(9);
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(ints(call(models[i % 2], {Tensor({INGOT_DEVICE_CUDA, i % 2}, values)})), chained(values, 4));
  }
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"cuda:1", "cuda:0"}, [&] { call(models[1], {Tensor(device, values)}); }));
  driver.context_current(&after);
  EXPECT_EQ(before, after);
}

TEST_F(FakeDriver, SaysWhenTheContextIsLost) {
  const Model model = load(chain(4));
  const Tensor input(device, random(9));
  fake->fail("cuGraphLaunch", 700);
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"context is lost"}, [&] { call(model, {input}); }));
}

TEST_F(FakeDriver, SaysThatAnIndexWasOutOfRange) {
  const Model model = load(chain(4));
  const Tensor input(device, random(9));
  fake->fail("cuStreamSynchronize", 710);
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"index was out of range", "context is lost"}, [&] { call(model, {input}); }));
}

TEST_F(FakeDriver, WeightsUploadWhileKernelsLoad) {
  PackageBuilder package;
  package.weight("table", {5000}, random(5000));
  package.entry("forward", {chain(2)});
  const std::string path = package.write({info.target});
  // Each of the two waits until the other has begun, which only different threads can do.
  std::mutex mutex;
  std::condition_variable changed;
  std::set<std::string> begun;
  fake->before = [&](const std::string& name) {
    if (name == "cuModuleLoadData" || name == "cuMemcpyAsync") {
      std::unique_lock lock(mutex);
      if (begun.insert(name).second) {
        changed.notify_all();
        EXPECT_TRUE(changed.wait_for(lock, std::chrono::seconds(60), [&] { return begun.size() == 2; })) << name;
      }
    }
  };
  const Model model(path, {.device = "cuda"});
  fake->before = nullptr;
  EXPECT_EQ(begun.size(), 2);
}

TEST_F(FakeDriver, PinnedCopiesLeaveTheHostFree) {
  const Stream stream(device);
  const PinnedMemory pinned(device, 64);
  const Memory memory(device, 64);
  const int before = fake->queued;
  check(ingot_memory_copy_async(device, memory.data(), pinned.data(), 64, stream.get()));
  check(ingot_memory_copy_async(device, pinned.data(), memory.data(), 64, stream.get()));
  EXPECT_EQ(fake->queued, before + 2);
}

TEST_F(FakeDriver, AnUpdateThatRunsOutOfMemoryChangesNothing) {
  PackageBuilder package;
  package.weight("first", {4}, {1, 2, 3, 4});
  package.weight("second", {4}, {5, 6, 7, 8});
  VariantBuilder v;
  v.add(v.combine(v.output({4}), v.weight(0), v.weight(1), 4, 10));
  package.entry("forward", {v});
  const Model model = load(package);
  const Tensor ones(host, Ints(4, 1));
  const auto update = [&] { model.update_weights(std::array{"first", "second"}, std::array{ones.get(), ones.get()}); };
  int allocations = 0;
  fake->before = [&](const std::string& name) {
    if (name == "cuMemAlloc_v2" && ++allocations == 2) {
      fake->fail(name, 2);
    }
  };
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"out of memory", "16 bytes"}, update));
  fake->before = nullptr;
  EXPECT_EQ(ints(call(model, {})), (Ints{15, 26, 37, 48}));
  update();
  EXPECT_EQ(ints(call(model, {})), Ints(4, 11));
}

TEST_F(FakeDriver, RecoversFromAnyFailedDriverCallAndLeaksNothing) {
  const Ints values = random(9);
  const Ints longer = random(11);
  const Tensor first(device, values);
  const Tensor second(device, longer);
  const Tensor moved(device, values);
  call(load(chain(4)), {first});
  const int handles = fake->handles;
  for (const char* name :
       {"cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemAlloc_v2", "cuGraphCreate",
        "cuGraphAddKernelNode_v2", "cuGraphAddDependencies_v2", "cuGraphInstantiateWithFlags", "cuGraphLaunch",
        "cuGraphExecKernelNodeSetParams_v2", "cuLaunchKernelEx"}) {
    {
      const Model model = load(chain(4));
      fake->fail(name, 2);
      EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"out of memory"}, [&] {
        call(model, {first});
        call(model, {moved});
        call(model, {second});
      })) << name;
      EXPECT_EQ(ints(call(model, {second})), chained(longer, 4)) << name;
      EXPECT_EQ(ints(call(model, {first})), chained(values, 4)) << name;
    }
    EXPECT_EQ(fake->handles, handles) << name;
  }
}

} // namespace
} // namespace ingot::test

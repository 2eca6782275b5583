// What an AMD GPU does in its own way, on the fake HIP runtime. The conformance suite runs there too.

#include <dlfcn.h>

#include "device/gpu/code_object.hpp"
#include "runtime/fixture.hpp"
#include "runtime/kernels.hpp"

namespace ingot::test {
namespace {

class FakeHip : public DeviceTest {
protected:
  void SetUp() override {
    fake = fake_control(kHipLibrary);
    if (fake == nullptr) {
      GTEST_SKIP() << "needs the fake HIP runtime";
    }
    use("hip");
  }

  template <class... Arguments> static int hip(const char* name, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(dlopen(kHipLibrary, RTLD_NOW), name))(arguments...);
  }

  fake::Control* fake = nullptr;
};

TEST_F(FakeHip, FindsTheGpusAndPicksTheirPlan) {
  EXPECT_STREQ(info.name, "hip:0");
  EXPECT_STREQ(info.target, "gfx942");
  EXPECT_EQ(info.processors, 304);
  EXPECT_EQ(info.shared_memory, 65536);
  ingot_device last{};
  check(ingot_gpu_get(ingot_gpu_count() - 1, &last));
  EXPECT_EQ(std::pair(last.type, last.index), std::pair(int{INGOT_DEVICE_ROCM}, 1));

  PackageBuilder package;
  package.entry("forward", {chain(3)});
  EXPECT_STREQ(Model(package.write({"cpu", "gfx942"})).info().device_name, "hip:0");
  const std::string others = package.write({"cpu", "sm_80", "gfx90a"});
  EXPECT_TRUE(
      fails(INGOT_ERROR_PACKAGE, {"gfx942", "cpu, sm_80, gfx90a"}, [&] { (void)Model(others, {.device = "hip"}); }));
}

TEST_F(FakeHip, UsesAnyGpuAndLeavesTheCurrentOneAlone) {
  PackageBuilder package;
  package.entry("forward", {chain(4)});
  const std::string path = package.write({info.target});
  const Ints values = random(9);
  for (const int current : {1, 0}) {
    hip("hipSetDevice", current);
    const std::array models{Model(path, {.device = "hip:0"}), Model(path, {.device = "hip:1"})};
    for (int i = 0; i < 2; ++i) {
      EXPECT_EQ(ints(call(models[i], {Tensor({INGOT_DEVICE_ROCM, i}, values)})), chained(values, 4));
    }
    EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"hip:1", "hip:0"}, [&] { call(models[1], {Tensor(device, values)}); }));
    int after = -1;
    hip("hipGetDevice", &after);
    EXPECT_EQ(after, current);
  }
}

TEST_F(FakeHip, ReplaysWhatComesBackAndLaunchesTheRestDirectly) {
  const Model model = load(chain(6), {.max_graphs = 2});
  const Ints values = random(64);
  const Ints expected = chained(values, 6);
  std::array inputs{Tensor(device, values), Tensor(device, Ints(64))};
  const Tensor output(device, values);
  const auto run = [&](int input, int size) {
    const ingot_buffer buffer{output.get().data, 256};
    const Ints got = ints(call(model, {inputs[input].view(0, {size}, {1})}, {.buffers = &buffer, .buffer_count = 1}));
    ASSERT_EQ(got, input == 0 ? Ints(expected.begin(), expected.begin() + size) : Ints(size));
  };
  for (int size = 64; size > 0; --size) {
    run(0, size);
  }
  EXPECT_EQ(model.stats().graph_builds, 0);
  EXPECT_TRUE(eventually([&] {
    const std::uint64_t before = model.stats().graph_replays;
    run(0, 40);
    run(1, 40);
    return model.stats().graph_replays - before == 2;
  }));
  EXPECT_EQ(model.stats().graph_builds, 2);
  for (int i = 0; i < 12; ++i) {
    run(0, i / 4);
  }
  EXPECT_EQ(model.stats().graphs, 2);
  EXPECT_EQ(model.stats().graph_patches, 0);
}

TEST_F(FakeHip, ACapturedCallKeepsItsMemoryWhenTheNextNeedsMore) {
  const Model model = load(chain(4));
  const Stream stream(device);
  const std::array values{random(5), random(3000)};
  const std::array inputs{Tensor(device, values[0]), Tensor(device, values[1])};
  void* graph = nullptr;
  void* exec = nullptr;
  ASSERT_EQ(hip("hipStreamBeginCapture", stream.get(), 0), 0);
  fake->calls.clear();
  const Results small = model(std::array<ingot_value, 1>{inputs[0]}, {.stream = stream.get()});
  const Results large = model(std::array<ingot_value, 1>{inputs[1]}, {.stream = stream.get()});
  EXPECT_EQ(std::ranges::count(fake->calls, "cuMemFree_v2"), 0);
  hip("hipStreamEndCapture", stream.get(), &graph);
  hip("hipGraphInstantiateWithFlags", &exec, graph, std::uint64_t{0});
  hip("hipGraphLaunch", exec, stream.get());
  EXPECT_EQ(ints(small, 0, stream.get()), chained(values[0], 4));
  EXPECT_EQ(ints(large, 0, stream.get()), chained(values[1], 4));
  hip("hipGraphExecDestroy", exec);
  hip("hipGraphDestroy", graph);
}

TEST_F(FakeHip, CooperativeKernelsKeepTheirKindOfLaunch) {
  const Model model = load(chain(3, {kCombineShared, kCombineCooperative}));
  const Ints values = random(9);
  const Tensor input(device, values);
  Results results;
  fake->calls.clear();
  for (int i = 0; i < 5; ++i) {
    model.call(0, std::array<ingot_value, 1>{input}, results);
    EXPECT_EQ(ints(results), chained(values, 3));
  }
  EXPECT_EQ(std::ranges::count(fake->calls, "hipModuleLaunchCooperativeKernel"), 5);
}

TEST_F(FakeHip, CopiesAnyLayoutWithFewCalls) {
  VariantBuilder v;
  const Ref a = v.input({3, 50, 2});
  v.add(v.copy(v.output({300}), a, 1200));
  const Model model = load(v);
  const Ints values = random(2000);
  Tensor source(device, values);
  for (const auto& [offset, strides, most] : {std::tuple{0, Sizes{1, 3, 150}, 6},
                                              {1, Sizes{100, 2, 1}, 1},
                                              {0, Sizes{400, 8, 1}, 1},
                                              {7, Sizes{0, 4, 2}, 3},
                                              {999, Sizes{-100, -2, -1}, 300}}) {
    fake->calls.clear();
    const Results results = call(model, {source.view(offset, {3, 50, 2}, strides)});
    EXPECT_LE(std::ranges::count_if(fake->calls, [](const auto& name) { return name.find("Memcpy") != name.npos; }),
              most + 1);
    const Ints got = ints(results);
    for (int i = 0; i < 300; ++i) {
      ASSERT_EQ(got[i], values[offset + (i / 100 * strides[0]) + (i / 2 % 50 * strides[1]) + (i % 2 * strides[2])]);
    }
  }
}

TEST_F(FakeHip, RefusesAGridOfMoreThreadsThanHipCounts) {
  VariantBuilder v;
  v.scalar_input("{'kind': 'int'}");
  const Ref out = v.output({1});
  v.add(v.combine(out, out, out, v.symbol("n", "'kind': 'scalar', 'input': 0"), 1, kCombineShared));
  EXPECT_TRUE(
      fails(INGOT_ERROR_INPUT, {"axis 0", "67108863", "67108864"}, [&] { call(load(v), {int_value(1 << 26)}); }));
}

TEST_F(FakeHip, RefusesAKernelThatDoesNotFitItsCodeOrTheDevice) {
  PackageBuilder package;
  package.entry("forward", {chain(1)});
  const auto refused = [&](ingot_status status, const Texts& parts) {
    return fails(status, parts, [&] { load(package); });
  };
  package.combine_code = code_object("combine", {8, 8, 8, 4, 4, 8}, combine_ptx());
  EXPECT_TRUE(refused(INGOT_ERROR_PACKAGE, {"expected 5 parameters", "takes 6"}));
  package.combine_code = code_object("combine", {8, 8, 8, 8, 4}, combine_ptx());
  EXPECT_TRUE(refused(INGOT_ERROR_PACKAGE, {"parameter 3 to be i32", "8 bytes"}));
  package.combine_code = code_object("combine", {8, 8, 8, 4, 4}, combine_ptx(), 32);
  EXPECT_TRUE(refused(INGOT_ERROR_PACKAGE, {"waves of 32", "64"}));
  package.combine_code = combine_ptx();
  EXPECT_TRUE(refused(INGOT_ERROR_PACKAGE, {"combine", "no ELF file"}));
  package.combine_code.clear();
  package.combine_fields = "'threads': 64, 'shared': 70000";
  EXPECT_TRUE(refused(INGOT_ERROR_DEVICE, {"70000", "65536"}));
  package.combine_fields = "'threads': 64, 'cluster': 2";
  EXPECT_TRUE(refused(INGOT_ERROR_PACKAGE, {"clusters"}));
}

TEST_F(FakeHip, RecoversFromAFailedCallAndLeavesNoErrorBehind) {
  const Ints values = random(9);
  const Tensor input(device, values);
  const int handles = fake->handles;
  for (const char* name : {"cuMemAlloc_v2", "hipModuleLaunchKernel", "cuGraphLaunch"}) {
    {
      const Model model = load(chain(4));
      Results results;
      const auto calls = [&] {
        EXPECT_TRUE(eventually([&] {
          model.call(0, std::array<ingot_value, 1>{input}, results);
          return model.stats().graph_replays != 0;
        }));
      };
      fake->fail(name, 2);
      EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"out of memory"}, calls)) << name;
      EXPECT_EQ(hip("hipGetLastError"), 0) << name;
      calls();
      EXPECT_EQ(ints(results), chained(values, 4)) << name;
    }
    EXPECT_EQ(fake->handles, handles) << name;
  }
}

TEST(CodeObject, IsReadWholeOrRefused) {
  const std::string whole = code_object("combine", {8, 2}, "");
  const auto read = [&](std::size_t size, const char* name) {
    return device::read_code_object(std::as_bytes(std::span(whole)).first(size), name);
  };
  EXPECT_EQ(read(whole.size(), "combine").parameters, (std::vector<std::size_t>{8, 2}));
  EXPECT_THROW(read(whole.size(), "other"), Error);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(read(size, "combine"), Error) << size;
  }
}

} // namespace
} // namespace ingot::test

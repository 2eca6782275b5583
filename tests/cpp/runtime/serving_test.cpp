// The memory budget, the caller's buffers, pinned memory and the choice of a target.

#include <atomic>
#include <future>
#include <thread>

#include "device/registry.hpp"
#include "run/loader.hpp"
#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

constexpr std::uint64_t kMiB = 1U << 20U;

/// chain(4) with a temporary of n MiB, and a host step that a test can hold a call in.
VariantBuilder hungry() {
  VariantBuilder v = chain(4);
  v.add(v.fill(v.temp(E("symbol", {}, "0") * (kMiB / 4)), 4, 0));
  v.add(v.step("host", {}, "'function': 'visit', 'arguments': [], 'results': 0"));
  return v;
}

/// Calls `visit` from the model's host step.
void serve(const Model& model, std::function<void()>& visit) {
  const ingot_host_function call = [](void* user, const ingot_host_call*) -> const char* {
    (*static_cast<std::function<void()>*>(user))();
    return nullptr;
  };
  model.register_function("visit", call, &visit);
}

std::uint64_t held(const Model& model) { return model.stats().arena_bytes + model.stats().graph_bytes; }

TEST_P(Conformance, CallsThatDoNotFitTheBudgetTogetherTakeTurns) {
  const Model model = load(hungry(), {.max_memory = 10 * kMiB});
  std::function<void()> visit = [&] {
    EXPECT_LE(model.stats().arena_bytes, 10 * kMiB);
    std::this_thread::yield();
  };
  serve(model, visit);
  std::vector<std::jthread> threads;
  threads.reserve(6);
  for (int tag = 0; tag < 6; ++tag) {
    threads.emplace_back([&, tag] {
      const Stream stream(device);
      for (int i = 0; i < 40; ++i) {
        const Ints values(1 + ((tag + i) % 9), tag);
        EXPECT_NO_THROW(
            EXPECT_EQ(ints(call(model, {Tensor(device, values)}, {.stream = stream.get()})), chained(values, 4)));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(model.stats().calls, 240);
  EXPECT_LE(held(model), 10 * kMiB);
}

TEST_P(Conformance, MemoryReturnsAndCallsOverlapOnceALargeSizeHasPassed) {
  const Model model = load(hungry(), {.max_memory = 10 * kMiB});
  const Tensor small(device, Ints{1});
  std::atomic<bool> armed = true;
  std::function<void()> visit = [&] {
    if (armed.exchange(false)) {
      const std::jthread other([&] { EXPECT_EQ(ints(call(model, {small})), chained({1}, 4)); });
    }
  };
  serve(model, visit);
  call(model, {small});
  EXPECT_EQ(model.stats().contexts, 2);
  call(model, {Tensor(device, Ints(9))});
  EXPECT_EQ(model.stats().contexts, 1);

  Results results;
  for (int i = 0; i < 4096; ++i) {
    model.call(0, std::array<ingot_value, 1>{small}, results);
  }
  ASSERT_LT(held(model), 3 * kMiB);
  armed = true;
  call(model, {small});
  EXPECT_EQ(model.stats().contexts, 2);
}

TEST_P(Conformance, ACallThatGrowsAfterAReadWaitsForMemory) {
  VariantBuilder v;
  const Ref a = v.input({1});
  const E n = v.read_symbol("n");
  v.add(v.read(a, {n}));
  const Ref large = v.temp(n * (kMiB / 4));
  v.add(v.copy(large, a, 4));
  v.add(v.step("host", {}, "'function': 'visit', 'arguments': [], 'results': 0"));
  v.add(v.copy(v.output({1}), large, 4));
  const Model model = load(v, {.max_memory = 16 * kMiB});
  const Tensor input(device, Ints{11});
  std::future<Results> second;
  std::atomic<bool> first = true;
  std::function<void()> visit = [&] {
    if (first.exchange(false)) {
      second = std::async(std::launch::async, [&] { return call(model, {input}); });
      EXPECT_EQ(second.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    }
  };
  serve(model, visit);
  EXPECT_EQ(ints(call(model, {input})), Ints{11});
  EXPECT_EQ(ints(second.get()), Ints{11});
  EXPECT_LE(held(model), 16 * kMiB);
}

TEST_F(Gpu, GraphsCountAgainstTheBudgetAndYieldToTemporaries) {
  const Model model = load(hungry(), {.max_memory = 6 * kMiB});
  std::function<void()> visit = [] {};
  serve(model, visit);
  for (const int size : {1, 5, 5, 5, 5}) {
    const Ints values = random(size);
    EXPECT_EQ(ints(call(model, {Tensor(device, values)})), chained(values, 4));
    EXPECT_LE(held(model), 6 * kMiB);
    EXPECT_EQ(model.stats().graphs != 0, size == 1);
    EXPECT_EQ(model.stats().graph_bytes != 0, size == 1);
  }
}

TEST_P(Conformance, RefusesOutputBuffersThatOverlap) {
  VariantBuilder v;
  const Ref a = v.input({8});
  v.add(v.copy(v.output({8}), a, 32));
  v.add(v.combine(v.output({8}), a, a, 8, 2));
  const Model model = load(v);
  const Ints values = random(8);
  const Tensor input(device, values);
  const Memory memory(device, 64);
  const auto run = [&](int offset) {
    const std::array<ingot_buffer, 2> buffers{{{memory.data(), 32}, {static_cast<char*>(memory.data()) + offset, 32}}};
    return call(model, {input}, {.buffers = buffers.data(), .buffer_count = 2});
  };
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"output 1", "overlaps output 0"}, [&] { run(16); }));
  const Results results = run(32);
  EXPECT_EQ(ints(results, 0), values);
  EXPECT_EQ(ints(results, 1), combined(values, 2, values));
}

TEST_P(Conformance, PinnedCopiesAndACallNeedOneWait) {
  const Model model = load(chain(4));
  const Stream stream(device);
  const Ints values = random(100);
  const PinnedMemory pinned(device, 800);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pinned.data()) % 256, 0);
  auto* const in = static_cast<std::int32_t*>(pinned.data());
  std::ranges::copy(values, in);
  const Tensor input(device, Ints(100));
  check(ingot_memory_copy_async(device, input.get().data, in, 400, stream.get()));
  const Results results = model(std::array<ingot_value, 1>{input}, {.stream = stream.get()});
  check(ingot_memory_copy_async(device, in + 100, results.tensor(0).data, 400, stream.get()));
  stream.synchronize();
  EXPECT_EQ(Ints(in + 100, in + 200), chained(values, 4));
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"pinned_allocate", "allocate"}, [&] { PinnedMemory(device, SIZE_MAX / 4); }));
  EXPECT_EQ(ingot_pinned_allocate(device, 8, nullptr), INGOT_ERROR_ARGUMENT);
}

TEST(Targets, TheBestOneIsPicked) {
  const Texts all{"cpu", "gfx942", "sm_100", "sm_80", "sm_90"};
  const auto best = [](const Texts& targets, const char* target, int architecture) {
    return run::best_target(targets, {.target = target, .architecture = architecture}).value_or("none");
  };
  for (const auto& [target, architecture, expected] : {std::tuple{"cpu", 0, "cpu"},
                                                       {"gfx942", 0, "gfx942"},
                                                       {"gfx90a", 0, "none"},
                                                       {"sm_75", 75, "none"},
                                                       {"sm_80", 80, "sm_80"},
                                                       {"sm_89", 89, "sm_80"},
                                                       {"sm_90", 90, "sm_90"},
                                                       {"sm_100", 100, "sm_100"},
                                                       {"sm_103", 103, "sm_80"},
                                                       {"sm_120", 120, "sm_80"}}) {
    EXPECT_EQ(best(all, target, architecture), expected) << target;
  }
  EXPECT_EQ(best({"sm_80", "sm_86", "sm_89"}, "sm_87", 87), "sm_86");
  EXPECT_EQ(best({"cpu", "sm_90"}, "sm_100", 100), "none");
}

TEST(Targets, AMissingDriverIsNamedAndTheCpuIsNoSubstitute) {
  PackageBuilder package;
  package.entry("forward", {chain(1)});
  for (const auto& [kind, name, target] :
       {std::tuple{device::Kind::cuda, "cuda", "sm_80"}, {device::Kind::hip, "hip", "gfx942"}}) {
    const std::string path = package.write({"cpu", target});
    const std::string index = concat(name, ":", device::gpus(kind).size());
    const std::string reason = device::gpus(kind).empty() ? device::absence(kind) : "the driver has";
    EXPECT_FALSE(reason.empty());
    EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {index, reason}, [&] { (void)Model(path, {.device = index.c_str()}); }));
    if (device::gpus().empty()) {
      const std::string only = package.write({target});
      EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {target, reason}, [&] { (void)Model(only); }));
    }
  }
}

} // namespace
} // namespace ingot::test

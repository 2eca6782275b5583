// A user's kernel may start beside the launch that came before it in eager, and beside no other.

#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

class UserPdl : public Gpu {
protected:
  void SetUp() override {
    Gpu::SetUp();
    if (!IsSkipped() && std::stoi(info.target + 3) < 90) {
      GTEST_SKIP() << "needs sm_90 or later";
    }
  }
};

TEST_F(UserPdl, ReadsWhatAnEarlierLaunchWroteWithoutWaiting) {
  for (const int kernel : {kCombineBeside, kCombineAstray}) {
    // The launch in between is unrelated, and does nothing when `m` is 0.
    VariantBuilder v;
    const E n = v.size("n", 0, 0);
    const E m = v.size("m", 1, 0);
    const Ref a = v.input({n});
    const Ref b = v.input({m});
    const Ref produced = v.temp(n);
    const Ref out = v.output({n});
    v.add(v.combine(produced, a, a, n, 3));
    if (kernel == kCombineBeside) {
      v.add(v.combine(v.output({m}), b, b, m, 5));
    }
    v.add(v.combine(out, produced, a, n, 3, kernel));
    v.add(v.fill(v.output({1}), 4, 0));
    for (const std::uint64_t no_graphs : {0, 1}) {
      for (const char* lanes : {"null", "1"}) {
        v.lanes = lanes;
        const Model model = load(v, {.no_graphs = no_graphs});
        for (const int between : {4, 4, 0, 0, 4, 0}) {
          const Ints values = random(20000);
          EXPECT_EQ(ints(call(model, {Tensor(device, values), Tensor(device, random(between))})), chained(values, 2));
        }
      }
    }
  }
}

TEST_F(UserPdl, DoesNotTakeTheMemoryOfTheLaunchBesideIt) {
  // Temporaries this large share memory wherever program order allows.
  VariantBuilder v;
  const Ref a = v.input({64});
  const std::array large{v.temp(10'000'000), v.temp(10'000'000)};
  v.add(v.combine(large[0], a, a, 64, 3));
  v.add(v.combine(v.output({64}), large[0], a, 64, 3));
  v.add(v.combine(large[1], a, a, 64, 5, kCombineBeside));
  v.add(v.copy(v.output({64}), large[1], 256));
  const Ints values = random(64);
  for (const std::uint64_t no_graphs : {0, 1}) {
    const Results results = call(load(v, {.no_graphs = no_graphs}), {Tensor(device, values)});
    EXPECT_EQ(ints(results, 0), chained(values, 2));
    EXPECT_EQ(ints(results, 1), combined(values, 5, values));
  }
}

TEST_F(UserPdl, AnyMixOfLaunchesGivesWhatProgramOrderGives) {
  constexpr int kCount = 64;
  for (int trial = 0; trial < 40; ++trial) {
    VariantBuilder v;
    v.lanes = concat(1 + (trial % 3));
    std::vector buffers{v.input({kCount})};
    std::vector<Ints> expected{random(kCount)};
    std::size_t settled = 1; // So many buffers are complete when the latest launch starts.
    for (int step = 0; step < 14; ++step) {
      const bool beside = step != 0 && step != 13 && engine() % 2 == 0;
      settled = beside ? settled : buffers.size();
      const std::size_t from = beside ? std::max<std::size_t>(settled - 1, 1) : settled;
      const std::size_t a = step == 13 ? 12 : from - 1 - (engine() % std::min<std::size_t>(from, 3));
      const std::size_t b = step == 13 ? 13 : engine() % from;
      const Ref out = step == 13 ? v.output({kCount}) : v.temp(kCount);
      v.add(v.combine(out, buffers[a], buffers[b], kCount, 3, beside ? kCombineBeside : kCombine));
      buffers.push_back(out);
      expected.push_back(combined(expected[a], 3, expected[b]));
      settled += beside ? 0 : 1;
    }
    for (const std::uint64_t no_graphs : {0, 1}) {
      EXPECT_EQ(ints(call(load(v, {.no_graphs = no_graphs}), {Tensor(device, expected[0])})), expected.back()) << trial;
    }
  }
}

} // namespace
} // namespace ingot::test

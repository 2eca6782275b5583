// Calls that wait, and the checks that their kernels report.

#include <future>

#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

/// Refuses a negative element, and then gives chained(a, 5).
VariantBuilder checked_chain(bool reads = false) {
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  v.add(v.refuse(a, n));
  if (reads) {
    v.add(v.read(a, {v.read_symbol("first")}));
  }
  Ref t = a;
  for (int step = 0; step < 5; ++step) {
    const Ref next = step == 4 ? v.output({n}) : v.temp(n);
    v.add(v.combine(next, t, a, n, 3));
    t = next;
  }
  return v;
}

class Checks : public Gpu {
protected:
  void SetUp() override {
    Gpu::SetUp();
    if (!IsSkipped() && std::stoi(info.target + 3) < 90) {
      GTEST_SKIP() << "needs sm_90";
    }
  }
};

TEST_F(Checks, AFailureNamesItsValueAndTheNextCallWorks) {
  const Model model = load(checked_chain());
  const Ints good{4, 5, 6};
  const Tensor input(device, good);
  const Tensor bad(device, {4, -9, 6});
  // Calls that do not wait come between, so graphs are patched with and without the report's address.
  for (int round = 0; round < 6; ++round) {
    EXPECT_TRUE(fails(INGOT_ERROR_CHECK, {"a value is negative: got -9"}, [&] { call(model, {bad}, {.wait = 1}); }));
    EXPECT_EQ(ints(call(model, {input}, {.wait = 1})), chained(good, 5));
    EXPECT_EQ(ints(call(model, {bad})), chained({4, -9, 6}, 5));
  }
}

TEST_F(Checks, AFailureIsToldBeforeWhatFollowsFromIt) {
  const Model model = load(checked_chain(true));
  Results results;
  const Tensor bad(device, Ints{-1, 2});
  const std::array<ingot_value, 1> inputs{bad};
  EXPECT_TRUE(fails(INGOT_ERROR_CHECK, {"got -1"}, [&] { model.call(0, inputs, results, {.wait = 1}); }));
  EXPECT_EQ(results.size(), 0);
}

TEST_F(Checks, AFailureReachesOnlyItsOwnCall) {
  const Model model = load(checked_chain());
  const auto work = [&](std::int32_t value) {
    const Stream stream(device);
    const Tensor input(device, Ints{1, value});
    int failures = 0;
    for (int i = 0; i < 50; ++i) {
      failures +=
          fails(INGOT_ERROR_CHECK, {}, [&] { call(model, {input}, {.stream = stream.get(), .wait = 1}); }) ? 1 : 0;
    }
    return failures;
  };
  auto bad = std::async(std::launch::async, work, -3);
  EXPECT_EQ(work(3), 0);
  EXPECT_EQ(bad.get(), 50);
}

} // namespace
} // namespace ingot::test

// Branches and loops on flags, which a GPU decides by itself.

#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

/// Its inputs are `a`, and `flags`, whose pairs are int64s. The result starts as a copy of `a`.
struct Flagged : VariantBuilder {
  Flagged() { add(copy(out, a, n * 4)); }

  /// out = out * scale + a
  Texts work(int scale, int kernel = kCombine) {
    return {combine(scratch, out, a, n, scale, kernel), copy(out, scratch, n * 4)};
  }
  /// Leaves `symbol` as the flag that it has read.
  Texts read_flag(const Ref& from) {
    symbol = read_symbol(concat("flag", count++), "'min': null");
    const Ref flag = temp(2);
    return {copy(flag, from, 8), read(flag, {symbol}, "int64")};
  }
  Texts branch(int flag, const Texts& then, const Texts& otherwise) {
    Texts steps = read_flag({flags.buffer, 8 * flag});
    const int condition = id({"ne", {symbol, 0}});
    steps.push_back(step("branch", {},
                         concat("'condition': ", condition, ", 'then': ", join(then), ", 'else': ", join(otherwise))));
    return steps;
  }
  /// Counts the first flag down by the third's first half, which is -1.
  Texts loop(Texts body) {
    const Ref left = temp(2);
    body.push_back(combine(left, left, {flags.buffer, 16}, 1, 1));
    const Texts test = read_flag(left);
    const int condition = id({"ne", {symbol, 0}});
    return {copy(left, flags, 8),
            step("loop", {}, concat("'test': ", join(test), ", 'condition': ", condition, ", 'body': ", join(body)))};
  }
  void add_all(const Texts& steps) {
    std::ranges::for_each(steps, [&](const std::string& each) { add(each); });
  }

  E n = size("n", 0, 0);
  Ref a = input({n});
  Ref flags = input({6});
  Ref out = output({n});
  Ref scratch = temp(n);
  E symbol = 0;
  int count = 0;
};

Ints flags_of(int first, int second) { return {first, 0, 0, second, -1, 0}; }

TEST_P(Conformance, TakesNestedBranchesOnFlags) {
  Flagged v;
  v.add_all(
      v.branch(0, v.branch(1, v.work(2, device.type == INGOT_DEVICE_CUDA ? kCombineEarly : kCombine), {}), v.work(5)));
  const Model model = load(v);
  // No call waits for the one before.
  std::deque<Tensor> inputs;
  std::vector<std::pair<Results, Ints>> calls;
  for (const int size : {3, 3, 40, 300, 0, 7}) {
    for (const auto& [first, second] : {std::pair{0, 0}, {0, 1}, {-9, 0}, {1, 4}}) {
      const Ints values = random(size);
      const Tensor& a = inputs.emplace_back(device, values);
      calls.emplace_back(call(model, {a, inputs.emplace_back(device, flags_of(first, second))}),
                         first != 0 && second == 0 ? values : combined(values, first != 0 ? 2 : 5, values));
    }
  }
  for (const auto& [results, expected] : calls) {
    EXPECT_EQ(ints(results), expected);
  }
}

TEST_P(Conformance, RepeatsALoopOnAFlagPastTheDevicesPauses) {
  Flagged v;
  v.add_all(v.loop(v.branch(1, v.work(3), v.work(-5))));
  const Model model = load(v);
  for (const int turns : {0, 1, 254, 255, 256, 700}) {
    const Ints values = random(1 + (turns % 9));
    Ints expected = values;
    for (int turn = 0; turn < turns; ++turn) {
      expected = combined(expected, turns % 2 != 0 ? 3 : -5, values);
    }
    EXPECT_EQ(ints(call(model, {Tensor(device, values), Tensor(device, flags_of(turns, turns % 2))})), expected);
  }
  if (device.type == INGOT_DEVICE_CUDA) {
    EXPECT_EQ(model.stats().graph_builds, 1);
    EXPECT_LE(model.stats().direct_launches, 6 * 3);
  }
}

TEST_F(Gpu, TheHostRunsAFlowUntilItsGraphIsBuilt) {
  Flagged v;
  v.add_all(v.branch(0, v.work(2), v.work(5)));
  const Model model = load(v);
  call(model, {Tensor(device, Ints()), Tensor(device, flags_of(1, 0))});
  int flag = 0;
  const auto direct_launches = [&] {
    const Ints values = random(7);
    const std::uint64_t before = model.stats().direct_launches;
    flag ^= 1;
    EXPECT_EQ(ints(call(model, {Tensor(device, values), Tensor(device, flags_of(flag, 0))})),
              combined(values, flag != 0 ? 2 : 5, values));
    return model.stats().direct_launches - before;
  };
  const std::uint64_t on_host = direct_launches();
  EXPECT_TRUE(eventually([&] { return direct_launches() < on_host; }));
  EXPECT_LT(direct_launches(), on_host);
}

TEST_P(Conformance, RefusesOnlyWhatTheTakenBranchCannotDo) {
  Flagged v;
  const std::string check = v.step("assert", {}, concat("'condition': ", v.id(v.n < 5), ", 'text': 'a short one'"));
  v.add_all(v.branch(0, {check}, v.work(2)));
  v.add_all(v.branch(1, {v.copy(v.out, v.a, 24)}, {}));
  const Model model = load(v);
  for (const int size : {2, 9}) {
    const Ints values = random(size);
    const Tensor a(device, values);
    EXPECT_EQ(ints(call(model, {a, Tensor(device, flags_of(0, 0))})), combined(values, 2, values));
    const Tensor refused(device, flags_of(size == 9 ? 1 : 0, 1));
    EXPECT_TRUE(size == 9 ? fails(INGOT_ERROR_INPUT, {"a short one"}, [&] { call(model, {a, refused}); })
                          : fails(INGOT_ERROR_PACKAGE, {"to lie inside"}, [&] { call(model, {a, refused}); }));
  }
}

TEST_P(Conformance, ReadsAFlagThatIsUsedAgain) {
  Flagged v;
  v.add_all(v.branch(0, v.work(2), {}));
  v.add(v.combine(v.scratch, v.out, v.a, v.n, v.symbol));
  v.add(v.copy(v.out, v.scratch, v.n * 4));
  const Model model = load(v);
  const Ints values = random(6);
  for (const int flag : {7, 0, 3}) {
    EXPECT_EQ(ints(call(model, {Tensor(device, values), Tensor(device, flags_of(flag, 0))})),
              combined(flag != 0 ? combined(values, 2, values) : values, flag, values));
  }
}

} // namespace
} // namespace ingot::test

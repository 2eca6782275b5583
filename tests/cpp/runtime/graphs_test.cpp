#include <filesystem>
#include <fstream>
#include <numeric>

#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

/// Calls a chain on prefixes of one tensor and into one buffer, so that only the size ever changes.
class Prefixes {
public:
  Prefixes(const Model& model, const Ints& values, int steps)
      : model_(model), expected_(chained(values, steps)), input_(model.device(), values),
        output_(model.device(), values) {}

  void check(int size) {
    const ingot_buffer buffer{output_.get().data, 4 * expected_.size()};
    const Results results = call(model_, {input_.view(0, {size}, {1})}, {.buffers = &buffer, .buffer_count = 1});
    ASSERT_EQ(ints(results), Ints(expected_.begin(), expected_.begin() + size));
  }

private:
  const Model& model_;
  Ints expected_;
  Tensor input_;
  Tensor output_;
};

TEST_F(Gpu, AfterTheFirstCallNoSizeBuildsAGraphOrLaunchesDirectly) {
  const Model model = load(chain(30));
  Prefixes prefixes(model, random(300), 30);
  prefixes.check(20);
  const ingot_stats before = model.stats();
  std::vector<int> sizes(300);
  std::iota(sizes.begin(), sizes.end(), 1);
  std::ranges::shuffle(sizes, engine);
  for (const int size : sizes) {
    prefixes.check(size);
  }
  EXPECT_EQ(model.stats().graph_builds, before.graph_builds);
  EXPECT_EQ(model.stats().graphs, 2);
  EXPECT_EQ(model.stats().direct_launches, 0);
  EXPECT_LE(model.stats().arena_bytes, 2U << 20U);
}

TEST_F(Gpu, AFirstCallOfAVariantForOneSizeForeseesTheOthers) {
  VariantBuilder single;
  single.add(single.fill(single.output({1}), 4, 0));
  single.input({1});
  PackageBuilder package;
  package.entry("forward", {single, chain(30)});
  const Model model = load(package);
  EXPECT_EQ(ints(call(model, {Tensor(device, Ints{7})})), Ints{0});
  const ingot_stats before = model.stats();
  Prefixes prefixes(model, random(64), 30);
  for (const int size : {20, 2, 64, 33}) {
    prefixes.check(size);
  }
  EXPECT_EQ(model.stats().graph_builds, before.graph_builds);
  EXPECT_EQ(model.stats().direct_launches, before.direct_launches);
}

TEST_F(Gpu, ALongRunOfVaryingSizesHasAHeadOfItsOwn) {
  const Model model = load(chain(60));
  Prefixes prefixes(model, random(90), 60);
  for (const int size : {20, 90, 1, 33, 20}) {
    prefixes.check(size);
  }
  EXPECT_EQ(model.stats().graphs, 3);
  EXPECT_EQ(model.stats().direct_launches, 0);
  // The first size has one graph for all of its steps.
  const ingot_stats before = model.stats();
  prefixes.check(20);
  EXPECT_EQ(model.stats().graph_replays - before.graph_replays, 1);
}

TEST_F(Gpu, PatchesMoreThanOneLaunchCanCarry) {
  const Model model = load(chain(500));
  Prefixes prefixes(model, random(64), 500);
  for (const int size : {3, 64, 7, 33}) {
    prefixes.check(size);
  }
  EXPECT_EQ(model.stats().direct_launches, 0);
}

TEST_F(Gpu, QueuedCallsOnOneContextKeepTheirOwnSizes) {
  const Model model = load(chain(60, {kCombine}), {.max_contexts = 1});
  const std::array streams{Stream(device), Stream(device)};
  const Ints values = random(64);
  const Ints expected = chained(values, 60);
  Tensor input(device, values);
  std::vector<Results> results;
  for (int size = 64; size > 0; --size) {
    results.push_back(model(std::array{input.view(0, {size}, {1})}, {.stream = streams[size / 3 % 2].get()}));
  }
  // To free memory waits for all streams. The fake driver then runs the one that patches as far ahead as it may.
  std::ignore = Tensor(device, Ints(1));
  for (int size = 64; size > 0; --size) {
    EXPECT_EQ(ints(results[64 - size], 0, streams[size / 3 % 2].get()),
              Ints(expected.begin(), expected.begin() + size));
  }
}

TEST_F(Gpu, ASizeThatRepeatsGetsAGraphOfItsOwn) {
  const Model model = load(chain(30));
  Prefixes prefixes(model, random(64), 30);
  for (const int size : {20, 33, 64, 33, 64, 33, 33, 33}) {
    prefixes.check(size);
  }
  EXPECT_EQ(model.stats().graphs, 2);
  prefixes.check(33);
  EXPECT_EQ(model.stats().graphs, 3);
  EXPECT_TRUE(eventually([&] {
    prefixes.check(64);
    const ingot_stats before = model.stats();
    for (const int size : {20, 33, 20, 33}) {
      prefixes.check(size);
    }
    return model.stats().graph_replays - before.graph_replays == 4;
  }));
  EXPECT_EQ(model.stats().direct_launches, 0);
}

TEST_F(Gpu, AClassThatWasNotForeseenGetsAGraphOnceItIsFrequent) {
  VariantBuilder v;
  v.scalar_input("{'kind': 'int'}");
  const E n = v.symbol("n", "'kind': 'scalar', 'input': 0");
  const Ref a = v.input({8});
  const Ref out = v.output({8});
  v.add(v.copy(out, a, 32));
  v.add(v.fill(out, 4 + (4 * E("mod", {n, 3})), 0));
  v.add(v.combine(out, out, a, 4 + (4 * E("mod", {n, 2})), n));
  v.add(v.combine(out, out, a, 8, 1));
  const Model model = load(v);
  const Tensor ones(device, Ints(8, 1));
  int k = 0;
  const auto uses_a_graph = [&] {
    const std::uint64_t before = model.stats().direct_launches;
    const Ints got = ints(call(model, {int_value(k), ones}));
    EXPECT_EQ(std::tuple(got[0], got[2], got[7]), std::tuple(2, k % 3 == 2 ? 2 : k + 2, k % 2 == 0 ? 2 : k + 2));
    ++k;
    return model.stats().direct_launches == before;
  };
  EXPECT_TRUE(uses_a_graph());
  for (int miss = 0; miss < 8; ++miss) {
    EXPECT_EQ(model.stats().graphs, 1);
    EXPECT_FALSE(uses_a_graph());
  }
  EXPECT_EQ(model.stats().graphs, 2);
  EXPECT_TRUE(eventually(uses_a_graph));
  while (k % 40 != 0) {
    EXPECT_TRUE(uses_a_graph());
  }
  EXPECT_EQ(model.stats().graph_builds, 2);
}

TEST_F(Gpu, KeepsNoMoreGraphsThanAsked) {
  const Model model = load(chain(4), {.max_graphs = 2});
  Prefixes prefixes(model, random(64), 4);
  for (int i = 0; i < 60; ++i) {
    prefixes.check(1 + (i / 6 % 5));
    EXPECT_EQ(model.stats().graphs, 2);
  }
}

TEST_F(Gpu, MoreClassesThanGraphsDoNotCostABuildInEachCall) {
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  const Ref out = v.output({n});
  v.add(
      v.launch(out, a, a, {v.combine_call(n, 1, 3, 0, kCombine, n < 10), v.combine_call(n, 1, 3, 0, kCombineShared)}));
  v.add(v.combine(out, out, a, n, 3));
  v.add(v.combine(out, out, a, n, 3));
  const Model model = load(v, {.max_graphs = 1});
  for (int i = 0; i < 80; ++i) {
    const Ints values = random(i % 2 == 0 ? 4 : 12);
    EXPECT_EQ(ints(call(model, {Tensor(device, values)})), chained(values, 3));
  }
  EXPECT_LE(model.stats().graph_builds, 1 + (80 / 8));
}

TEST_F(Gpu, FreshTensorsPatchOnlyTheNodeThatWritesTheOutput) {
  const Model model = load(chain(20));
  std::vector<Tensor> inputs;
  std::vector<Results> outputs;
  ingot_stats before{};
  for (int i = 0; i < 8; ++i) {
    before = model.stats();
    const Ints values = random(50);
    outputs.push_back(call(model, {inputs.emplace_back(device, values)}));
    EXPECT_EQ(ints(outputs.back()), chained(values, 20));
  }
  EXPECT_EQ(model.stats().patched_nodes - before.patched_nodes, 1);
}

TEST_F(Gpu, EachSetOfKernelsIsAClassWhoseGraphOmitsEmptySteps) {
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  const Ref out = v.output({n});
  v.add(
      v.launch(out, a, a, {v.combine_call(n, 1, 2, 0, kCombine, n < 10), v.combine_call(n, 1, 4, 0, kCombineShared)}));
  v.add(v.launch(out, out, a, {v.combine_call(n, E("mod", {n, 2}), 5, 0)}));
  v.add(v.combine(out, out, a, n, 7));
  v.add(v.combine(out, out, a, n, 9));
  const Model model = load(v);
  for (const int size : {4, 11, 5, 12, 0, 3}) {
    const Ints values = random(size);
    const Ints first = combined(values, size < 10 ? 2 : 4, values);
    EXPECT_EQ(ints(call(model, {Tensor(device, values)})),
              combined(combined(size % 2 == 1 ? combined(first, 5, values) : first, 7, values), 9, values));
  }
  EXPECT_EQ(model.stats().graph_builds, 1 + 4);
  EXPECT_EQ(model.stats().direct_launches, 0);
}

TEST_F(Gpu, LaunchAttributesHoldOnBothPaths) {
  if (std::stoi(info.target + 3) < 90) {
    GTEST_SKIP() << "needs sm_90 or later";
  }
  // Only a cluster of two covers all of the elements with half the blocks.
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  const Ref out = v.output({n});
  v.add(v.combine(out, a, a, n, 3, kCombineShared));
  v.add(v.launch(out, out, a,
                 {v.combine_call(E("floordiv", {n, 2}), 1, 3, 0, kCombineCluster, E("eq", {E("mod", {n, 2}), 0})),
                  v.combine_call(n, 1, 3, 0, kCombineEarly, n < 50), v.combine_call(n, 1, 3, 0)}));
  v.add(v.combine(out, out, a, n, 3, kCombineCooperative));
  for (const std::uint64_t no_graphs : {0, 1}) {
    const Model model = load(v, {.no_graphs = no_graphs});
    const Model early = load(chain(30, {kCombineEarly, kCombineEarly, kCombine}), {.no_graphs = no_graphs});
    for (const int size : {7, 8, 61, 9, 0, 64, 7}) {
      const Ints values = random(size);
      EXPECT_EQ(ints(call(model, {Tensor(device, values)})), chained(values, 3));
      EXPECT_EQ(ints(call(early, {Tensor(device, values)})), chained(values, 30));
    }
  }
}

TEST_F(Gpu, EncodesTensorMapsAfreshForNewAddresses) {
  if (std::stoi(info.target + 3) < 90) {
    GTEST_SKIP() << "needs sm_90 or later";
  }
  VariantBuilder v;
  const E n = v.size("n", 0, 1);
  const Ref a = v.input({4, n});
  const Ref box = v.temp(16);
  v.add(v.fill(box, 64, 0));
  v.add(v.step("launch", {v.operand(a, "r"), v.operand(box, "w")},
               concat("'alternatives': [{'kernel': ", int{kFetch}, ", 'grid': ", v.ids({1, 1, 1}),
                      ", 'args': [{'operand': 0, 'sizes': ", v.ids({4, n}), ", 'strides': ", v.ids({n, 1}),
                      ", 'box': [4, 4], 'item': 4, 'type': 3, 'swizzle': 0}, {'operand': 1}]}]")));
  v.add(v.copy(v.output({16}), box, 64));
  for (const std::uint64_t no_graphs : {0, 1}) {
    const Model model = load(v, {.no_graphs = no_graphs});
    std::vector<Tensor> inputs;
    for (const int width : {8, 8, 20, 12, 20, 4, 64, 12}) {
      const Ints values = random(4 * width);
      const Ints got = ints(call(model, {inputs.emplace_back(device, values, Sizes{4, width})}));
      for (int i = 0; i < 16; ++i) {
        EXPECT_EQ(got[i], values[(i / 4 * width) + (i % 4)]);
      }
    }
  }
}

TEST_F(Gpu, ChoosesTheBestTargetOrListsThem) {
  PackageBuilder package;
  package.entry("forward", {chain(3)});
  EXPECT_STREQ(Model(package.write({"cpu", "sm_75", info.target})).info().target, info.target);
  const Model older(package.write({"cpu", "sm_75"}));
  const Ints values = random(9);
  EXPECT_EQ(ints(call(older, {Tensor(device, values)})), chained(values, 3));
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {info.target, "cpu, sm_999"},
                    [&] { (void)Model(package.write({"cpu", "sm_999"}), {.device = "cuda"}); }));
}

TEST_F(Gpu, AVariantsLanesBoundItsGraph) {
  VariantBuilder v;
  const Ref a = v.input({4});
  for (int scale = 0; scale < 10; ++scale) {
    v.add(v.combine(v.output({4}), a, a, 4, scale));
  }
  // Each step beyond the lanes has to follow one other.
  for (const auto& [lanes, expected] : {std::pair{"null", 2}, {"1", 9}, {"3", 7}, {"99", 2}}) {
    const std::filesystem::path folder = temporary_path();
    std::filesystem::create_directory(folder);
    v.lanes = lanes;
    const Ints values = random(4);
    setenv("INGOT_DUMP_GRAPHS", folder.c_str(), 1);
    EXPECT_EQ(ints(call(load(v), {Tensor(device, values)}), 9), combined(values, 9, values));
    unsetenv("INGOT_DUMP_GRAPHS");
    std::ifstream dump(std::filesystem::directory_iterator(folder)->path());
    int edges = 0;
    for (std::string word; dump >> word;) {
      edges += word == "->" ? 1 : 0;
    }
    EXPECT_EQ(edges, expected) << lanes;
  }
  v.lanes = "0";
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"lanes"}, [&] { load(v); }));
}

TEST_F(Gpu, DumpsEachGraph) {
  const std::filesystem::path folder = temporary_path();
  std::filesystem::create_directory(folder);
  setenv("INGOT_DUMP_GRAPHS", folder.c_str(), 1);
  call(load(chain(3), {.max_graphs = 1}), {Tensor(device, random(4))});
  unsetenv("INGOT_DUMP_GRAPHS");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 1);
}

} // namespace
} // namespace ingot::test

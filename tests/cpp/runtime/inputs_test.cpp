#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

/// out = 2 * a + b for two [n, 4] inputs; with `in_place`, into a.
VariantBuilder pair_of_matrices(bool in_place, const std::string& more = "'dtype': 'int32'") {
  VariantBuilder v;
  const E n = v.size("n", 0, 0, "'min': 0, 'max': 64");
  const Ref a = v.input({n, 4}, more);
  const Ref b = v.input({n, 4});
  v.guard(E("ne", {n, 13}), "n != 13");
  v.add(v.combine(in_place ? a : v.output({n, 4}), a, b, n * 4, 2));
  return v;
}

Ints gather(const Ints& values, int offset, int rows, int down, int across) {
  Ints result;
  for (int i = 0; i < rows * 4; ++i) {
    result.push_back(values[offset + (i / 4 * down) + (i % 4 * across)]);
  }
  return result;
}

TEST_P(Conformance, NamesWhatIsWrongWithAnInputAndStillWorks) {
  const Model model = load(pair_of_matrices(false));
  const Ints values = random(400);
  Tensor all(device, values);
  const ingot_value good = all.view(0, {3, 4}, {4, 1});
  ingot_value wrong_dtype = good;
  wrong_dtype.as.tensor.dtype = float32;
  ingot_value wrong_device = good;
  wrong_device.as.tensor.device = {INGOT_DEVICE_CUDA, 7};
  ingot_value no_data = good;
  no_data.as.tensor.data = nullptr;
  const ingot_value large = all.view(0, {65, 4}, {4, 1});
  const ingot_value unlucky = all.view(0, {13, 4}, {4, 1});
  const std::vector<std::pair<std::vector<ingot_value>, Texts>> cases{
      {{good}, {"expected 2 inputs, got 1"}},
      {{good, int_value(1)}, {"input 'b'", "a tensor", "the int 1"}},
      {{all, good}, {"input 'a'", "rank 2", "[n, 4]", "rank 1", "[400]"}},
      {{good, wrong_dtype}, {"input 'b'", "int32", "float32"}},
      {{wrong_device, good}, {"input 'a'", info.name, "cuda:7"}},
      {{good, no_data}, {"input 'b'", "null"}},
      {{good, all.view(0, {3, 5}, {5, 1})}, {"input 'b'", "[n, 4]", "[3, 5]"}},
      {{good, all.view(0, {2, 4}, {4, 1})}, {"input 'b'", "n = 3", "[2, 4]"}},
      {{good, all.view(0, {3, 4}, {INT64_MAX, 1})}, {"input 'b'", "beyond any memory"}},
      {{large, large}, {"input 'a'", "n <= 64", "65"}},
      {{unlucky, unlucky}, {"input 'a'", "n != 13", "model.py:7"}}};
  for (const auto& item : cases) {
    EXPECT_TRUE(fails(INGOT_ERROR_INPUT, item.second, [&] { call(model, item.first); }));
  }
  EXPECT_EQ(model.stats().direct_launches, 0);
  const Ints first = gather(values, 0, 3, 4, 1);
  EXPECT_EQ(ints(call(model, {good, good})), combined(first, 2, first));
}

TEST_P(Conformance, CopiesOtherLayoutsInAndWritesBack) {
  const Ints values = random(200);
  const Ints other = random(20);
  const Tensor b(device, other, {5, 4});
  // An input that the plan lets stay on the host takes the same checks by another road.
  for (const ingot_device home : {device, host}) {
    const Model reader = load(pair_of_matrices(false, "'dtype': 'int32', 'host': true"));
    const Model writer = load(pair_of_matrices(true, "'dtype': 'int32', 'host': true"));
    for (const auto& [offset, down, across] :
         {std::array{0, 4, 1}, {3, 4, 1}, {0, 1, 5}, {2, 30, 3}, {8, 8, 1}, {99, -4, -1}}) {
      Tensor all(home, values);
      const ingot_value a = all.view(offset, {5, 4}, {down, across});
      const Ints result = combined(gather(values, offset, 5, down, across), 2, other);
      EXPECT_EQ(ints(call(reader, {a, b})), result);
      call(writer, {a, b});
      Ints expected = values;
      for (int i = 0; i < 20; ++i) {
        expected[offset + (i / 4 * down) + (i % 4 * across)] = result[i];
      }
      EXPECT_EQ(to_host<std::int32_t>(all.get()), expected);
    }
    Tensor all(home, values);
    EXPECT_EQ(ints(call(reader, {all.view(1, {5, 4}, {0, 1}), b})), combined(gather(values, 1, 5, 0, 1), 2, other));
  }
}

TEST_P(Conformance, AWrittenInputMayInterleaveButNotOverlap) {
  const Model model = load(pair_of_matrices(true));
  const Ints values = random(64);
  Tensor all(device, values);
  const ingot_value left = all.view(0, {5, 4}, {8, 1});
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"input 'a'", "overlaps input 'b'"},
                    [&] { call(model, {left, all.view(3, {5, 4}, {8, 1})}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"input 'a'", "strides [2, 1]"},
                    [&] { call(model, {all.view(44, {5, 4}, {2, 1}), left}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"input 'a'", "strides [0, 1]"},
                    [&] { call(model, {all.view(44, {5, 4}, {0, 1}), left}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"overlaps input 'b'"}, [&] { call(model, {left, left}); }));
  EXPECT_TRUE(
      fails(INGOT_ERROR_INPUT, {"overlaps input 'b'"}, [&] { call(model, {left, all.view(35, {5, 4}, {0, 0})}); }));
  call(model, {left, all.view(4, {5, 4}, {8, 1})});
  EXPECT_EQ(gather(to_host<std::int32_t>(all.get()), 0, 5, 8, 1),
            combined(gather(values, 0, 5, 8, 1), 2, gather(values, 4, 5, 8, 1)));
}

TEST_P(Conformance, ReadsScalarsFromAHostInput) {
  VariantBuilder v;
  const E count = v.read_symbol("count");
  v.add(v.read({v.input({2}, "'dtype': 'int32', 'host': true").buffer, 4}, {count}));
  v.add(v.fill(v.output({count}), count * 4, 0));
  const Model model = load(v);
  for (const ingot_device home : {host, device}) {
    Tensor counts(home, Ints{1, 2, 3, 4});
    EXPECT_EQ(ints(call(model, {counts.view(0, {2}, {1})})), Ints(2));
    EXPECT_EQ(ints(call(model, {counts.view(1, {2}, {2})})), Ints(4));
  }
}

TEST_P(Conformance, RunsTheFirstVariantThatFits) {
  std::vector<VariantBuilder> variants(3);
  for (int i = 0; i < 3; ++i) {
    VariantBuilder& v = variants[i];
    const E n = v.size("n", 0, 0, i == 0 ? "'max': 4" : "'max': 8");
    const Ref a = v.input({n});
    v.scalar_input(i == 2 ? "{'kind': 'none'}" : "{'kind': 'bool', 'value': true}");
    v.add(v.combine(v.output({n}), a, a, n, i));
  }
  PackageBuilder package;
  package.entry("forward", variants);
  const Model model = load(package);
  for (const auto& [size, flag, variant] :
       {std::tuple{4, bool_value(true), 0}, {5, bool_value(true), 1}, {2, none_value(), 2}}) {
    const Ints a = random(size);
    const Results results = call(model, {Tensor(device, a), flag});
    EXPECT_EQ(results.variant(), variant);
    EXPECT_EQ(ints(results), combined(a, variant, a));
  }
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"input 'a'", "n <= 8"},
                    [&] { call(model, {Tensor(device, random(9)), none_value()}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"input 'b'", "True", "False"},
                    [&] { call(model, {Tensor(device, random(2)), bool_value(false)}); }));
}

TEST_P(Conformance, AnInputWithExactStridesIsNeverCopiedIntoShape) {
  std::vector<VariantBuilder> variants(2);
  for (int i = 0; i < 2; ++i) {
    VariantBuilder& v = variants[i];
    const E n = v.size("n", 0, 0);
    const Ref a =
        v.input({n, 4}, "'dtype': 'int32', 'exact': true", i == 0 ? std::vector<E>{4, 1} : std::vector<E>{1, n});
    v.add(v.combine(v.output({n * 4}), a, a, n * 4, i + 1));
  }
  PackageBuilder package;
  package.entry("forward", variants);
  const Model model = load(package);
  const Ints values = random(80);
  Tensor all(device, values);
  for (const auto& [offset, rows, down, across, variant] :
       {std::array{0, 5, 4, 1, 0}, {0, 5, 1, 5, 1}, {1, 5, 1, 5, 1}, {0, 1, 77, 1, 0}, {0, 0, 9, 9, 0}}) {
    const Ints stored = gather(values, offset, rows, 4, 1);
    EXPECT_EQ(ints(call(model, {all.view(offset, {rows, 4}, {down, across})})), combined(stored, variant + 1, stored));
  }
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"input 'a'", "strides [4, 1], got [8, 1]", "an example of that layout"},
                    [&] { call(model, {all.view(0, {5, 4}, {8, 1})}); }));
}

TEST_P(Conformance, PutsOutputsWhereTheCallerSays) {
  const Model model = load(chain(4));
  const Ints values = random(10);
  const Tensor a(device, values);
  const Tensor mine(device, Ints(10));
  ingot_buffer buffer{mine.get().data, 40};
  const ingot_call_options with_buffer{.buffers = &buffer, .buffer_count = 1};
  call(model, {a}, with_buffer);
  EXPECT_EQ(to_host<std::int32_t>(mine.get()), chained(values, 4));
  buffer.bytes = 39;
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"output 0", "40 bytes", "39"}, [&] { call(model, {a}, with_buffer); }));
  buffer = {a.get().data, 40};
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"output 0", "input 'a'"}, [&] { call(model, {a}, with_buffer); }));

  const ingot_allocator give = [](void* user, std::size_t, const ingot_tensor* output) {
    return output->shape[0] == 10 ? user : nullptr;
  };
  const ingot_call_options with_allocator{.allocator = give, .allocator_user = mine.get().data};
  EXPECT_EQ(call(model, {a}, with_allocator).tensor(0).data, mine.get().data);
  EXPECT_TRUE(
      fails(INGOT_ERROR_DEVICE, {"allocator"}, [&] { call(model, {Tensor(device, random(3))}, with_allocator); }));

  Results kept = call(model, {a});
  EXPECT_EQ(ints(call(model, {kept[0]})), chained(chained(values, 4), 4));
  EXPECT_EQ(ints(kept), chained(values, 4));
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"input 'a'", "results"}, [&] { model.call(0, kept.values(), kept); }));
  EXPECT_EQ(kept.size(), 0);
}

TEST_P(Conformance, KeepsToItsMemoryBound) {
  VariantBuilder v = chain(3);
  const Ref large = v.temp(E("symbol", {}, "0") * E("symbol", {}, "0") * 1000);
  v.add(v.fill(large, 4, 0));
  const Model model = load(v, {.max_memory = 8U << 20U});
  const Ints small = random(40);
  EXPECT_TRUE(
      fails(INGOT_ERROR_DEVICE, {"out of memory", "8388608"}, [&] { call(model, {Tensor(device, random(50))}); }));
  EXPECT_EQ(ints(call(model, {Tensor(device, small)})), chained(small, 3));
  EXPECT_LE(model.stats().arena_bytes, 8U << 20U);

  const Model unbounded = load(v);
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"out of memory"}, [&] { call(unbounded, {Tensor(device, random(100000))}); }));
  EXPECT_EQ(ints(call(unbounded, {Tensor(device, small)})), chained(small, 3));
}

TEST(Api, AcceptsOlderAndNewerStructsAndRefusesMisuse) {
  PackageBuilder package;
  package.entry("forward", {chain(1)});
  const std::string path = package.write({"cpu"});
  struct Newer {
    ingot_load_options known{.struct_size = sizeof(Newer)};
    std::uint64_t unknown = 1;
  } newer;
  ingot_model* handle = nullptr;
  EXPECT_EQ(ingot_model_load(path.c_str(), &newer.known, &handle), INGOT_ERROR_ARGUMENT);
  newer.unknown = 0;
  ASSERT_EQ(ingot_model_load(path.c_str(), &newer.known, &handle), INGOT_OK);

  ingot_entry_info older{.struct_size = offsetof(ingot_entry_info, input_names), .output_count = 77};
  EXPECT_EQ(ingot_model_entry(handle, 0, &older), INGOT_OK);
  EXPECT_TRUE(older.input_count == 1 && older.output_count == 77);
  EXPECT_EQ(ingot_model_entry(handle, 1, &older), INGOT_ERROR_ARGUMENT);
  EXPECT_EQ(ingot_model_call(handle, 0, nullptr, 1, nullptr, Results().get()), INGOT_ERROR_ARGUMENT);
  EXPECT_EQ(ingot_model_call(nullptr, 0, nullptr, 0, nullptr, Results().get()), INGOT_ERROR_ARGUMENT);
  ingot_model_destroy(handle);

  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"'decode'", "'forward'"}, [&] { (void)Model(path).find_entry("decode"); }));
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"'tpu'"}, [&] { (void)Model(path, {.device = "tpu"}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"cuda:99"}, [&] { (void)Model(path, {.device = "cuda:99"}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"sm_999"}, [&] { (void)Model(package.write({"sm_999"})); }));
}

TEST_P(Conformance, OnlyTheCpuCatchesAKernelThatLeavesItsBuffer) {
  if (on_gpu()) {
    GTEST_SKIP() << "a GPU does not check accesses";
  }
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  v.add(v.combine(v.temp(4), a, a, n, 1));
  const Model model = load(v);
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"combine", "model.py:12"}, [&] { call(model, {Tensor(device, random(5))}); }));
  EXPECT_EQ(call(model, {Tensor(device, random(4))}).size(), 0);
}

} // namespace
} // namespace ingot::test

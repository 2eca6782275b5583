#include <cmath>
#include <cstring>

#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

// The sanitizers' builds run a kernel many times slower.
#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
constexpr int kMany = 4000;
#else
constexpr int kMany = 50000;
#endif

TEST_P(Conformance, RunsEverySizeWithAndWithoutGraphsAndReuse) {
  for (const ingot_load_options& options : {ingot_load_options{}, {.no_graphs = 1}, {.no_reuse = 1}}) {
    const Model model = load(chain(40), options);
    for (const int n : {17, 0, 1, 300, 17, kMany / 10, 2}) {
      const Ints a = random(n);
      EXPECT_EQ(ints(call(model, {Tensor(device, a)})), chained(a, 40)) << n;
    }
    EXPECT_EQ(model.stats().calls, 7);
  }
}

TEST_P(Conformance, FillsAndCopiesExactRangesAtAnyAlignment) {
  VariantBuilder v;
  const Ref a = v.input({1200});
  v.scalar_input("{'kind': 'int'}");
  v.scalar_input("{'kind': 'int'}");
  const E at = v.symbol("at", "'kind': 'scalar', 'input': 1");
  const E bytes = v.symbol("bytes", "'kind': 'scalar', 'input': 2");
  const Ref out = v.output({1200});
  v.add(v.fill(out, 4800, 0));
  v.add(v.fill({out.buffer, at}, bytes, 0xab));
  v.add(v.copy({out.buffer, at + 2400}, {a.buffer, 32}, bytes));
  const Model model = load(v);
  const Ints values = random(1200);
  const Tensor input(device, values);
  for (const int offset : {0, 1, 16, 36}) {
    for (const int count : {0, 1, 16, 47, 2001}) {
      std::vector<std::byte> expected(4800);
      std::memset(&expected[offset], 0xab, count);
      std::memcpy(&expected[offset + 2400], &values[8], count);
      EXPECT_EQ(to_host(call(model, {input, int_value(offset), int_value(count)}).tensor(0)), expected);
    }
  }
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"copy_2", "2401 bytes"},
                    [&] { call(model, {input, int_value(0), int_value(2401)}); }));
}

TEST_P(Conformance, RoundsFloatArgumentsToTheirWidth) {
  VariantBuilder v;
  v.scalar_input("{'kind': 'float'}");
  const E x = v.symbol("x", "'kind': 'scalar', 'input': 0", "'float': true");
  v.add(v.store(v.output({1}, "float32"), x, kStoreF32));
  v.add(v.store(v.output({1}, "float16"), x, kStoreF16));
  v.add(v.store(v.output({1}, "bfloat16"), x, kStoreBF16));
  const Model model = load(v);
  for (const auto& [value, half, brain] :
       {std::tuple{0.3, 0x34cd, 0x3e9a}, {1.0, 0x3c00, 0x3f80}, {-HUGE_VAL, 0xfc00, 0xff80}, {1e5, 0x7c00, 0x47c3}}) {
    const Results results = call(model, {float_value(value)});
    EXPECT_EQ(to_host<float>(results.tensor(0))[0], static_cast<float>(value));
    EXPECT_EQ(to_host<std::uint16_t>(results.tensor(1))[0], half);
    EXPECT_EQ(to_host<std::uint16_t>(results.tensor(2))[0], brain);
  }
  EXPECT_EQ(to_host<float>(call(model, {int_value(3)}).tensor(0))[0], 3);
}

TEST_P(Conformance, RefusesGridsAndScalarsThatDoNotFitBeforeAnyLaunch) {
  VariantBuilder v;
  const E rows = v.size("rows", 0, 0);
  const Ref a = v.input({rows});
  v.scalar_input("{'kind': 'int'}");
  const E scale = v.symbol("scale", "'kind': 'scalar', 'input': 1");
  v.add(v.fill(a, 4, 0));
  v.add(v.launch(a, a, a, {v.combine_call(1, rows, scale, 1)}));
  const Model model = load(v);
  const Tensor tall(device, Ints(65536, 1));
  const Tensor legal(device, Ints(65535, 1));
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"combine", "axis 1", "65535", "65536", "model.py:12"},
                    [&] { call(model, {tall, int_value(2)}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"combine", "i32", "2147483648"},
                    [&] { call(model, {legal, int_value(std::int64_t{1} << 31)}); }));
  EXPECT_EQ(to_host<std::int32_t>(tall.get())[0], 1);
  EXPECT_EQ(to_host<std::int32_t>(legal.get())[0], 1);
  call(model, {legal, int_value(2)});
  EXPECT_EQ(to_host<std::int32_t>(legal.get()).back(), 3);
}

TEST_P(Conformance, SizesTemporariesAndOutputsFromReads) {
  VariantBuilder v;
  const Ref a = v.input({kMany});
  const Ref counts = v.input({2});
  const E first = v.read_symbol("first", concat("'min': 0, 'max': ", kMany));
  const E second = v.read_symbol("second");
  const Ref early = v.temp(kMany);
  const Ref middle = v.temp(first);
  const Ref late = v.temp(second);
  v.add(v.combine(early, a, a, kMany, 2));
  v.add(v.read(counts, {first}));
  v.add(v.combine(middle, early, a, first, 5));
  v.add(v.read({counts.buffer, 4}, {second}));
  v.add(v.step("assert", {}, concat("'condition': ", v.id(second < first + 1), ", 'text': 'second <= first'")));
  v.add(v.combine(late, middle, early, second, 7));
  v.add(v.combine(late, late, middle, second, 1));
  v.add(v.copy(v.output({second}), late, second * 4));
  v.scalar_output("int", first + second);
  const Model model = load(v);

  const Ints values = random(kMany);
  const Tensor input(device, values);
  const Ints thrice = combined(values, 2, values);
  const Ints half_way = combined(thrice, 5, values);
  const Ints whole = combined(combined(half_way, 7, thrice), 1, half_way);
  for (const Ints& pair : {Ints{3, 2}, {0, 0}, {900, 5}, {1000, 1000}, {kMany, kMany / 5 * 4}, {7, 7}}) {
    const Results results = call(model, {input, Tensor(device, pair)});
    EXPECT_EQ(ints(results), Ints(whole.begin(), whole.begin() + pair[1]));
    EXPECT_EQ(results[1].as.integer, pair[0] + pair[1]);
    EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {concat("0 <= first <= ", kMany), "first = -1"},
                      [&] { call(model, {input, Tensor(device, Ints{-1, 0})}); }));
    EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"second <= first", "second = 9"},
                      [&] { call(model, {input, Tensor(device, Ints{1, 9})}); }));
  }
}

TEST_P(Conformance, ReadsEveryKindOfScalar) {
  for (const auto& [dtype, bits, expected] : {std::tuple{"int8", 0xfe, -2.0},
                                              {"uint16", 0xfffe, 65534.0},
                                              {"bool", 2, 1.0},
                                              {"float16", 0xb800, -0.5},
                                              {"bfloat16", 0x4049, 3.140625},
                                              {"float8_e4m3fn", 0x7e, 448.0},
                                              {"float32", 0x3fc00000, 1.5}}) {
    VariantBuilder v;
    const E x = v.read_symbol("x", concat("'float': ", std::strstr(dtype, "float") != nullptr ? "true" : "false"));
    v.add(v.read(v.input({1}), {x}, dtype));
    v.scalar_output("float", E("to_float", {x}));
    EXPECT_EQ(call(load(v), {Tensor(device, Ints{bits})})[0].as.real, expected) << dtype;
  }
}

TEST_P(Conformance, TakesBranchesAndRepeatsLoops) {
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  const Ref start = v.input({2}); // The number of passes, and -1.
  const Ref left = v.temp(1);
  const Ref sum = v.temp(n);
  const Ref scratch = v.temp(n);
  const Ref out = v.output({n});
  const E passes = v.read_symbol("passes");
  v.add(v.copy(left, start, 4));
  v.add(v.fill(sum, n * 4, 0));
  const Texts body{v.combine(scratch, sum, a, n, 2), v.copy(sum, scratch, n * 4),
                   v.combine(left, left, {start.buffer, 4}, 1, 1)};
  v.add(v.step(
      "loop", {},
      concat("'test': [", v.read(left, {passes}), "], 'condition': ", v.id(0 < passes), ", 'body': ", join(body))));
  v.add(v.step("branch", {},
               concat("'condition': ", v.id(n < 10), ", 'then': [", v.copy(out, sum, n * 4), "], 'else': [",
                      v.combine(out, sum, a, n, -1), "]")));
  const Model model = load(v);
  for (const auto& [size, count] : {std::pair{4, 0}, {4, 5}, {30, 3}, {9, 1}}) {
    const Ints values = random(size);
    Ints expected(values.size());
    for (int pass = 0; pass < count; ++pass) {
      expected = combined(expected, 2, values);
    }
    EXPECT_EQ(ints(call(model, {Tensor(device, values), Tensor(device, Ints{count, -1})})),
              size < 10 ? expected : combined(expected, -1, values));
  }
}

TEST_P(Conformance, CountsTheTurnsOfNestedLoops) {
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  const Ref scratch = v.temp(n);
  const Ref out = v.output({n});
  const E outer = v.read_symbol("outer");
  const E inner = v.read_symbol("inner");
  const auto repeat = [&](const E& turn, const E& count, const Texts& body) {
    const std::string test = v.step("turn", {}, concat("'symbols': [", turn.literal, "]"));
    return v.step("loop", {},
                  concat("'test': [", test, "], 'condition': ", v.id(turn < count), ", 'body': ", join(body)));
  };
  v.add(v.fill(out, n * 4, 0));
  v.add(
      repeat(outer, n,
             {repeat(inner, outer, {v.combine(scratch, a, out, n, outer * 3 + inner), v.copy(out, scratch, n * 4)})}));
  const Model model = load(v);
  for (const int size : {1, 2, 7}) {
    const Ints values = random(size);
    Ints expected(values.size());
    for (int i = 0; i < size; ++i) {
      for (int j = 0; j < i; ++j) {
        expected = combined(values, (i * 3) + j, expected);
      }
    }
    EXPECT_EQ(ints(call(model, {Tensor(device, values)})), expected);
  }
}

const char* reverse(void* user, const ingot_host_call* call) {
  const ingot_value* arguments = call->arguments;
  if (call->argument_count != 4 || call->result_count != 1 || arguments[1].as.list.items[0].as.integer == 13) {
    return "unlucky";
  }
  *static_cast<std::string*>(user) = concat(arguments[1].as.list.items[1].as.string, arguments[2].kind);
  Ints values = to_host<std::int32_t>(arguments[0].as.tensor, call->stream);
  std::ranges::reverse(values);
  check(ingot_memory_copy(call->device, arguments[3].as.tensor.data, values.data(), 4 * values.size(), call->stream));
  return nullptr;
}

TEST_P(Conformance, CallsHostFunctions) {
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  const Ref before = v.temp(n);
  const Ref after = v.temp(n);
  const std::string layout = concat(", 'dtype': 'int32', 'sizes': ", v.ids({n}), ", 'strides': ", v.ids({1}), "}");
  v.add(v.combine(before, a, a, n, 4));
  v.add(v.step("host", {v.operand(before, "r"), v.operand(after, "w")},
               concat("'function': 'lib::reverse', 'results': 1, 'arguments': [{'operand': 0", layout,
                      ", {'list': [{'int': ", v.id(n), "}, {'string': 'mode'}]}, null, {'operand': 1", layout, "]")));
  v.add(v.combine(v.output({n}), after, a, n, 2));
  const Model model = load(v);
  const Ints values = random(20);
  EXPECT_STREQ(model.info().host_functions[0], "lib::reverse");
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"lib::reverse"}, [&] { call(model, {Tensor(device, values)}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"lib::other"}, [&] { model.register_function("lib::other", reverse); }));

  std::string seen;
  model.register_function("lib::reverse", reverse, &seen);
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"unlucky"}, [&] { call(model, {Tensor(device, random(13))}); }));
  Ints reversed = combined(values, 4, values);
  std::ranges::reverse(reversed);
  const Stream stream(device);
  EXPECT_EQ(ints(call(model, {Tensor(device, values)}, {.stream = stream.get()})), combined(reversed, 2, values));
  EXPECT_EQ(seen, "mode0");
}

TEST_P(Conformance, DrawsFreshSeedsThatRepeatWhenAsked) {
  VariantBuilder v;
  const Ref out = v.output({3}, "int64");
  v.add(v.store(out, v.symbol("one", "'kind': 'seed'"), kStoreU64));
  v.add(v.store({out.buffer, 8}, v.symbol("two", "'kind': 'seed'"), kStoreU64));
  v.add(v.store({out.buffer, 16}, -1, kStoreU64));
  const Model model = load(v);
  const auto draw = [&](const std::uint64_t* seed = nullptr) {
    return to_host<std::int64_t>(call(model, {}, {.seed = seed}).tensor(0));
  };
  EXPECT_EQ(model.entry(0).random, 1);
  model.seed(5);
  const auto first = draw();
  EXPECT_TRUE(first[0] != first[1] && first[0] >= 0 && first[1] >= 0 && first[2] == -1);
  EXPECT_NE(draw(), first);
  model.seed(5);
  EXPECT_EQ(draw(), first);
  const std::uint64_t seed = 11;
  EXPECT_EQ(draw(&seed), draw(&seed));
}

// Steps write and read random columns of a few shared matrices, so a missing edge or a wrong reuse changes the result.
TEST_P(Conformance, RandomPlansMatchProgramOrder) {
  constexpr int kColumns = 6;
  for (int round = 0; round < 8; ++round) {
    VariantBuilder v;
    const E n = v.size("n", 0, 0);
    std::vector<Ref> columns{v.input({n})};
    const std::array matrices{v.output({n, kColumns}), v.output({n, kColumns})};
    v.add(v.fill(matrices[0], n * 4 * kColumns, 0));
    v.add(v.fill(matrices[1], n * 4 * kColumns, 0));
    std::vector<std::array<unsigned, 4>> script;
    for (int i = 0; i < 50; ++i) {
      const auto [kind, a, b, where] = script.emplace_back(std::array<unsigned, 4>{
          static_cast<unsigned>(engine() % 4), static_cast<unsigned>(engine() % columns.size()),
          static_cast<unsigned>(engine() % columns.size()), static_cast<unsigned>(engine() % (2 * kColumns))});
      if (kind < 2) {
        const Ref column{matrices[where % 2].buffer, where / 2 * 4, {n}, {kColumns}};
        v.add(v.launch(column, columns[a], columns[b], {v.combine_call(1, n, i, kColumns)}));
      } else {
        const Ref next = v.temp(n);
        v.add(v.combine(next, kind == 2 ? columns[a] : matrices[where % 2], columns[b], n, i));
        columns.push_back(next);
      }
    }
    // A small budget makes the planner share memory as tightly as it can.
    const Model model = load(v, {.max_contexts = round % 2 == 0 ? 0U : 1U << 20U, .max_memory = 1U << 30U});
    for (const int size : {5, 200, 1, 70}) {
      std::vector<Ints> values{random(size)};
      std::array<Ints, 2> expected{Ints(size * kColumns), Ints(size * kColumns)};
      for (int i = 0; const auto& [kind, a, b, where] : script) {
        const Ints& matrix = expected[where % 2];
        const Ints result =
            combined(kind == 3 ? Ints(matrix.begin(), matrix.begin() + size) : values[a], i++, values[b]);
        for (int row = 0; row < size && kind < 2; ++row) {
          expected[where % 2][(row * kColumns) + (where / 2)] = result[row];
        }
        if (kind >= 2) {
          values.push_back(result);
        }
      }
      const Results results = call(model, {Tensor(device, values[0])});
      EXPECT_EQ(ints(results, 0), expected[0]);
      EXPECT_EQ(ints(results, 1), expected[1]);
    }
  }
}

} // namespace
} // namespace ingot::test

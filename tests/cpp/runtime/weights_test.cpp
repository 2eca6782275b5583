#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "package/write.hpp"
#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

const Ints kFirst{1, 2, 3, 4, 5, 6};
const Ints kSecond{10, 20, 30, 40, 50, 60};

/// out = 2 * (first, as stored by columns) + 3 * second, where the last term is a derived weight.
PackageBuilder layer(bool external = false) {
  PackageBuilder package;
  package.manifest_fields = "'unused_weights': ['spare'], ";
  package.weight("first", {2, 3}, kFirst, "'strides': [1, 2], 'aliases': ['tied']");
  package.weight("second", {6}, external ? Ints() : kSecond, external ? "'external': true" : "");
  package.weight("folded", {6}, {}, "'derived': true");
  VariantBuilder prepare;
  const Ref second = prepare.weight(1);
  prepare.add(prepare.combine(prepare.weight(2), second, second, 6, 2));
  package.prepare = prepare.json();
  VariantBuilder v;
  const Ref left = v.temp(6);
  const Ref right = v.temp(6);
  v.add(v.copy(left, v.weight(0), 24));
  v.add(v.copy(right, v.weight(2), 24));
  v.add(v.combine(v.output({6}), left, right, 6, 2));
  package.entry("forward", {v});
  return package;
}

Ints layer_result(const Ints& first, const Ints& second) {
  return combined({first[0], first[3], first[1], first[4], first[2], first[5]}, 2, combined(second, 2, second));
}

std::string write_second(const Ints& values) {
  const std::string path = temporary_path();
  write_safetensors(path, {{"second", DType::int32, {6}, std::as_bytes(std::span(values))}});
  return path;
}

TEST_P(Conformance, LaysOutDerivesAndUpdatesWeights) {
  const Model model = load(layer());
  EXPECT_EQ(ints(call(model, {})), layer_result(kFirst, kSecond));
  for (const ingot_device home : {host, device}) {
    const Ints first = random(6);
    const Ints second = random(12);
    const Tensor matrix(home, first, {2, 3});
    Tensor vector(home, second);
    model.update_weights(std::array{"tied", "second", "spare"},
                         std::array{matrix.get(), vector.view(1, {6}, {2}).as.tensor, vector.get()});
    EXPECT_EQ(ints(call(model, {})),
              layer_result(first, {second[1], second[3], second[5], second[7], second[9], second[11]}));
    const Tensor back(home, Ints(6), {2, 3});
    model.read("first", back.get());
    EXPECT_EQ(to_host<std::int32_t>(back.get()), first);
  }
}

TEST_P(Conformance, LargeWeightsLoadSideBySideAndDamageToAnyIsFound) {
  // Two have rows that are longer than a piece of the upload.
  const std::vector<Sizes> shapes{{700, 1001}, {2, 600'001}, {1, 3}, {1500, 901}, {1, 1}, {3, 530'000}, {1024, 512}};
  PackageBuilder package;
  std::vector<Ints> values;
  for (const Sizes& shape : shapes) {
    const std::string name = concat("w", values.size());
    const std::string layout = values.size() % 2 == 1 ? concat("'strides': [1, ", shape[0], "]") : "";
    package.weight(name, shape, values.emplace_back(random(shape[0] * shape[1])), layout);
  }
  package.entry("forward", {chain(1)});
  const std::string path = package.write({info.target});
  const Model model(path, {.device = GetParam()});
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const Tensor back(host, Ints(values[i].size()), shapes[i]);
    model.read(concat("w", i), back.get());
    EXPECT_EQ(to_host<std::int32_t>(back.get()), values[i]) << i;
  }
  for (const char* name : {"w0", "w2", "w3", "w5"}) {
    const std::string damaged = temporary_path();
    std::filesystem::copy_file(path, damaged, std::filesystem::copy_options::overwrite_existing);
    std::fstream file(damaged, std::ios::in | std::ios::out | std::ios::binary);
    file.seekp(static_cast<std::streamoff>(SafetensorsFile(path).find(name)->offset)) << "damage" << std::flush;
    EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"damaged", name}, [&] { Model(damaged, {.device = GetParam()}); }));
    EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"damaged", name}, [&] { model.update_weights(damaged); }));
    std::filesystem::remove(damaged);
  }
}

TEST_P(Conformance, ABadUpdateChangesNothing) {
  const Model model = load(layer());
  const Tensor vector(host, random(6));
  const Tensor floats(host, random(6), {2, 3}, float32);
  for (const auto& [name, tensor, text] : {std::tuple{"third", vector.get(), "no weight named 'third'"},
                                           {"first", vector.get(), "expected sizes [2, 3], got [6]"},
                                           {"first", floats.get(), "expected dtype int32, got float32"},
                                           {"folded", vector.get(), "computed from other weights"}}) {
    const std::array names{"second", name};
    const std::array tensors{vector.get(), tensor};
    EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {text}, [&] { model.update_weights(names, tensors); }));
  }
  EXPECT_EQ(ints(call(model, {})), layer_result(kFirst, kSecond));
}

TEST_P(Conformance, TakesWeightsFromOtherFiles) {
  const Ints loaded = random(6);
  const Ints updated = random(6);
  const std::string path = write_second(loaded);
  PackageBuilder package = layer(true);
  package.manifest_fields += "'weights_file': 'elsewhere.safetensors', ";
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"elsewhere.safetensors"}, [&] { load(package); }));
  const Model model = load(package, {.weights = path.c_str()});
  EXPECT_EQ(ints(call(model, {})), layer_result(kFirst, loaded));
  model.update_weights(write_second(updated));
  EXPECT_EQ(ints(call(model, {})), layer_result(kFirst, updated));
}

TEST_P(Conformance, TakesWeightsFromShardsByListOrIndex) {
  const Ints first = random(6);
  const Ints second = random(6);
  const std::array paths{temporary_path(), write_second(second)};
  write_safetensors(paths[0], {{"tied", DType::int32, {2, 3}, std::as_bytes(std::span(first))}});
  const std::array shards{paths[0].c_str(), paths[1].c_str()};
  const auto index_of = [&](const std::string& last) {
    const std::string path = temporary_path() + ".index.json";
    std::ofstream(path) << R"({"metadata": {}, "weight_map": {"tied": )" << std::filesystem::path(paths[0]).filename()
                        << R"(, "second": ")" << last << "\"}}";
    return path;
  };
  const std::string index = index_of(std::filesystem::path(paths[1]).filename());
  const Ints expected = layer_result(first, second);
  EXPECT_EQ(ints(call(load(layer(true), {.weights = index.c_str()}), {})), expected);
  EXPECT_EQ(ints(call(load(layer(true), {.weight_shards = shards.data(), .weight_shard_count = 2}), {})), expected);

  const Model model = load(layer());
  for (const auto& [last, text] : {std::pair<std::string, std::string>{"absent", "No such file"},
                                   {paths[1], "in the index's folder"},
                                   {std::filesystem::path(paths[0]).filename(), "no such tensor"}}) {
    const std::string bad = index_of(last);
    EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {text}, [&] { model.update_weights(bad); }));
  }
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"one value of 'second'"},
                    [&] { model.update_weights(std::array{index.c_str(), shards[1]}); }));
  EXPECT_EQ(ints(call(model, {})), layer_result(kFirst, kSecond));
  model.update_weights(shards);
  EXPECT_EQ(ints(call(model, {})), expected);
}

TEST_P(Conformance, EachCallSeesAllOldOrAllNewWeights) {
  const Model model = load(layer());
  const std::array firsts{kFirst, random(6)};
  const std::array seconds{kSecond, random(6)};
  std::atomic<int> running = 3;
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const Stream stream(device);
      Results results;
      for (int i = 0; i < 200; ++i) {
        model.call(0, {}, results, {.stream = stream.get()});
        const Ints got = ints(results, 0, stream.get());
        EXPECT_TRUE(got == layer_result(firsts[0], seconds[0]) || got == layer_result(firsts[1], seconds[1]));
      }
      --running;
    });
  }
  for (int i = 1; running != 0; ++i) {
    const Tensor first(host, firsts[i % 2], {2, 3});
    const Tensor second(host, seconds[i % 2]);
    model.update_weights(std::array{"first", "second"}, std::array{first.get(), second.get()});
    std::this_thread::yield();
  }
}

TEST_P(Conformance, AShortSoakOfMixedSizesAndSwappedWeightsKeepsMemoryFlat) {
  constexpr int kSize = 300;
  const std::array versions{random(kSize), random(kSize), random(kSize)};
  PackageBuilder package;
  package.weight("first", {kSize}, versions[0]);
  package.weight("last", {kSize}, versions[0]);
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  const Ref middle = v.temp(n);
  v.add(v.combine(middle, a, v.weight(0), n, 3));
  v.add(v.combine(middle, middle, a, n, 3));
  v.add(v.combine(v.output({n}), middle, v.weight(1), n, 3));
  package.entry("forward", {v});
  const Model model = load(package, {.max_graphs = 3, .max_contexts = 8});
  const Ints values = random(kSize);
  std::vector<Ints> expected;
  expected.reserve(versions.size());
  for (const Ints& weight : versions) {
    expected.push_back(combined(combined(combined(values, 3, weight), 3, values), 3, weight));
  }

  std::atomic<int> running = 8;
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (unsigned seed = 0; seed < 8; ++seed) {
    threads.emplace_back([&, seed] {
      const Stream stream(device);
      Tensor input(device, values);
      Results results;
      std::minstd_rand sizes(seed + 1);
      for (int i = 0; i < 150; ++i) {
        const auto size = static_cast<std::int64_t>(1 + (sizes() % (i % 2 == 0 ? kSize : 3)));
        model.call(0, std::array{input.view(0, {size}, {1})}, results, {.stream = stream.get()});
        const Ints got = ints(results, 0, stream.get());
        const auto matches = [&](const Ints& whole) { return std::ranges::equal(got, std::span(whole).first(size)); };
        EXPECT_TRUE(std::ranges::any_of(expected, matches));
      }
      --running;
    });
  }
  for (int i = 1; running != 0; ++i) {
    const Tensor weight(i % 2 == 0 ? host : device, versions[i % 3]);
    model.update_weights(std::array{"first", "last"}, std::array{weight.get(), weight.get()});
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  threads.clear();
  EXPECT_EQ(model.stats().weight_bytes, 2 * 4 * kSize);
  EXPECT_LE(model.stats().arena_bytes, 8 * (2U << 20U));
  EXPECT_LE(model.stats().graphs, 8 * 3);
}

TEST_P(Conformance, ThreadsGetTheirOwnAnswersFromBoundedContexts) {
  const Model model = load(chain(5), {.max_contexts = 4});
  std::vector<std::jthread> threads;
  for (int tag = 1; tag <= 6; ++tag) {
    threads.emplace_back([&, tag] {
      const Stream stream(device);
      const Ints values(static_cast<std::size_t>(tag) * 7, tag);
      const Tensor input(device, values);
      Results results;
      for (int i = 0; i < 300; ++i) {
        model.call(0, std::array<ingot_value, 1>{input}, results, {.stream = stream.get()});
        EXPECT_EQ(ints(results, 0, stream.get()), chained(values, 5));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(model.stats().calls, 1800);
  EXPECT_LE(model.stats().contexts, 4);
}

/// "step" does total = 2 * total + a and count += a; "peek" returns total.
PackageBuilder accumulator() {
  PackageBuilder package;
  package.weight("total", {2}, {1, 2}, "'state': true");
  package.weight("count", {2}, {0, 0}, "'state': true");
  VariantBuilder step;
  const Ref a = step.input({2});
  const Ref total = step.weight(0);
  const Ref count = step.weight(1);
  const Ref next = step.temp(2);
  step.add(step.combine(next, total, a, 2, 2));
  step.add(step.copy(total, next, 8));
  step.add(step.combine(count, count, a, 2, 1));
  VariantBuilder peek;
  peek.add(peek.copy(peek.output({2}), peek.weight(0), 8));
  package.entry("step", {step});
  package.entry("peek", {peek});
  return package;
}

TEST_P(Conformance, StatesAreSeparateAndOrderTheirCallsAcrossStreams) {
  const Model model = load(accumulator());
  const State other = model.new_state();
  const std::array streams{Stream(device), Stream(device)};
  const Tensor a(device, Ints{5, 7});
  const Tensor b(device, Ints{1, 1});
  const auto read = [&](const char* name, ingot_state* state) {
    const Tensor to(host, Ints(2));
    model.read(name, to.get(), state);
    return to_host<std::int32_t>(to.get());
  };
  Results results;
  model.call(0, std::array<ingot_value, 1>{a}, results, {.stream = streams[0].get()});
  model.call(0, std::array<ingot_value, 1>{b}, results);
  model.call(0, std::array<ingot_value, 1>{b}, results, {.stream = streams[0].get(), .state = other.get()});
  model.call(model.find_entry("peek"), {}, results, {.stream = streams[1].get()});
  EXPECT_EQ(ints(results, 0, streams[1].get()), (Ints{15, 23}));
  EXPECT_EQ(read("count", nullptr), (Ints{6, 8}));
  EXPECT_EQ(read("total", other.get()), (Ints{3, 5}));

  model.reset_state();
  EXPECT_EQ(read("total", nullptr), (Ints{1, 2}));
  EXPECT_EQ(read("count", nullptr), (Ints{0, 0}));
  model.update_weights(std::array{"count"}, std::array{a.get()});
  EXPECT_EQ(read("count", nullptr), (Ints{5, 7}));
  EXPECT_EQ(read("count", other.get()), (Ints{1, 1}));
  model.reset_state(other.get());
  EXPECT_EQ(read("count", other.get()), (Ints{5, 7}));
  EXPECT_EQ(model.stats().state_bytes, 32);
  EXPECT_TRUE(
      fails(INGOT_ERROR_ARGUMENT, {"another"}, [&] { call(load(accumulator()), {a}, {.state = other.get()}); }));
}

} // namespace
} // namespace ingot::test

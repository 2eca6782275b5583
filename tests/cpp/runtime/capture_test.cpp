// Calls inside the caller's own capture, and everything else beside one.

#include "runtime/captured.hpp"

namespace ingot::test {
namespace {

class Capture : public Gpu {
protected:
  void SetUp() override {
    Gpu::SetUp();
    if (!IsSkipped()) {
      owned.emplace(device);
      stream = owned->get();
    }
  }

  /// Captures one call, whose outputs are `results`.
  std::unique_ptr<Captured> capture(const Model& model, const std::vector<ingot_value>& inputs,
                                    ingot_state* state = nullptr) {
    return std::make_unique<Captured>(stream,
                                      [&] { model.call(0, inputs, results, {.stream = stream, .state = state}); });
  }

  /// total = total * 2 + scale, and the output is total + scale.
  static PackageBuilder counter() {
    PackageBuilder package;
    package.weight("total", {2}, {1, 2}, "'state': true");
    package.weight("scale", {2}, {10, 20});
    VariantBuilder v;
    const Ref next = v.temp(2);
    const Ref total = v.weight(0);
    const Ref scale = v.weight(1);
    v.add(v.combine(next, total, scale, 2, 2));
    v.add(v.copy(total, next, 8));
    v.add(v.combine(v.output({2}), total, scale, 2, 1));
    package.entry("forward", {v});
    return package;
  }

  std::optional<Stream> owned;
  ingot_stream stream = nullptr;
  Results results;
};

TEST_F(Capture, ReplaysBesideOtherCalls) {
  const Model model = load(chain(6));
  const Tensor input(device, random(30));
  const auto graph = capture(model, {input});
  for (int i = 0; i < 2; ++i) {
    const Ints values = random(30);
    const Ints others = random(3000);
    check(ingot_memory_copy(device, input.get().data, values.data(), 120, stream));
    graph->replay(stream);
    EXPECT_EQ(ints(call(model, {Tensor(device, others)})), chained(others, 6));
    EXPECT_EQ(ints(results, 0, stream), chained(values, 6));
  }
  EXPECT_EQ(model.stats().contexts, 2);
}

TEST_F(Capture, ThousandsOfGraphsCanLiveAtOnce) {
  const Model model = load(chain(1));
  const Ints values = random(8);
  const Tensor input(device, values);
  std::vector<std::unique_ptr<Captured>> graphs;
  while (graphs.size() < 1700 && !HasFailure()) {
    graphs.push_back(capture(model, {input}));
  }
  graphs.front()->replay(stream);
  EXPECT_EQ(ints(results, 0, stream), chained(values, 1));
}

TEST_F(Capture, AGraphThatIsGoneGivesItsMemoryBack) {
  const Model model = load(chain(3));
  const Ints values = random(8);
  const Tensor input(device, values);
  const auto kept = capture(model, {input});
  const std::uint64_t one = model.stats().arena_bytes;
  for (int i = 0; i < 20; ++i) {
    capture(model, {input});
  }
  EXPECT_TRUE(eventually([&] { return capture(model, {input}), model.stats().arena_bytes == 2 * one; }));
  if (const fake::Control* fake = fake_control("libcuda.so.1")) {
    EXPECT_LE(fake->addresses, 64 * model.stats().arena_bytes);
  }
  kept->replay(stream);
  EXPECT_EQ(ints(results, 0, stream), chained(values, 3));
}

TEST_F(Capture, ACallKeepsItsAddressesWhenTheNextOutgrowsThem) {
  // The second call's temporary is more than the first one's arena has addresses for.
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  const Ref room = v.temp(n * n * 4);
  v.add(v.combine(room, a, a, n, 3));
  v.add(v.combine(v.output({n}), room, a, n, 3));
  const Model model = load(v);
  const std::array values{random(5), random(3000)};
  const std::array inputs{Tensor(device, values[0]), Tensor(device, values[1])};
  std::array<Results, 2> outputs;
  const Captured graph(stream, [&] {
    for (std::size_t i = 0; i < 2; ++i) {
      model.call(0, std::array<ingot_value, 1>{inputs[i]}, outputs[i], {.stream = stream});
    }
  });
  graph.replay(stream);
  for (std::size_t i = 0; i < 2; ++i) {
    EXPECT_EQ(ints(outputs[i], 0, stream), chained(values[i], 2));
    EXPECT_EQ(ints(call(model, {inputs[i]})), chained(values[i], 2));
  }
}

TEST_F(Capture, TheGraphOutlivesTheModelAndTheState) {
  const fake::Control* fake = fake_control("libcuda.so.1");
  results = call(load(counter()), {});
  const auto handles = [&] { return fake != nullptr ? fake->handles.load() : 0; };
  const int before = handles();
  std::optional model = load(counter());
  std::optional state = model->new_state();
  auto graph = capture(*model, {}, state->get());
  state.reset();
  model.reset();
  {
    const Model usurper = load(counter());
    graph->replay(stream);
    call(usurper, {});
    graph->replay(stream);
    EXPECT_EQ(ints(results, 0, stream), (Ints{44, 88}));
  }
  graph.reset();
  EXPECT_TRUE(eventually([&] { return handles() == before; }));
}

TEST_F(Capture, ReadsResetsAndUpdatesWaitForQueuedReplays) {
  const Model model = load(counter());
  const auto graph = capture(model, {});
  const Tensor total(host, Ints(2));
  const Tensor scale(host, Ints{100, 200});
  const auto replay_late = [&] { keep_busy(stream), graph->replay(stream); };
  replay_late();
  model.read("total", total.get());
  EXPECT_EQ(to_host<std::int32_t>(total.get()), (Ints{12, 24}));
  replay_late();
  model.reset_state();
  replay_late();
  model.update_weights(std::array{"scale"}, std::array{scale.get()});
  EXPECT_EQ(ints(results, 0, stream), (Ints{22, 44}));
  graph->replay(stream);
  EXPECT_EQ(ints(results, 0, stream), (Ints{224, 448}));
}

TEST_F(Capture, NothingThatAModelDoesRuinsAnUnrelatedCapture) {
  const Stream other(device);
  const Tensor total(host, Ints(2));
  const Ints values = random(8);
  const Tensor input(device, values);
  const Tensor copy(device, Ints(8));
  for (const unsigned flags : {device::cuda::kStreamNonBlocking, 0U}) {
    std::optional model = load(counter(), {.max_contexts = 1});
    auto old = capture(*model, {});
    std::optional dropped = load(chain(4));
    capture(*dropped, {input});
    Results scratch;
    model->call(0, {}, scratch); // On the default stream.
    void* unrelated = nullptr;
    drive(&device::Driver::stream_create, &unrelated, flags);
    const Captured graph(unrelated, [&] {
      check(ingot_memory_copy_async(device, copy.get().data, input.get().data, 32, unrelated));
      model->call(0, {}, scratch, {.stream = other.get()});
      model->read("total", total.get());
      model->reset_state();
      model->update_weights(std::array{"scale"}, std::array{total.get()}, other.get());
      const State state = load(counter()).new_state();
      dropped.reset();
      model.reset();
    });
    graph.replay(unrelated);
    EXPECT_EQ(to_host<std::int32_t>(copy.get(), unrelated), values);
    EXPECT_EQ(to_host<std::int32_t>(total.get()), (Ints{34, 68}));
    drive(&device::Driver::stream_destroy, unrelated);
  }
}

TEST_F(Capture, RefusesRandomNumbersThatEveryReplayWouldRepeat) {
  VariantBuilder v;
  v.add(v.store(v.output({1}, "uint64"), v.symbol("seed", "'kind': 'seed'"), kStoreU64));
  const Model model = load(v);
  const std::uint64_t seed = 3;
  const Captured graph(stream, [&] {
    EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"random numbers"}, [&] { model({}, {.stream = stream, .seed = &seed}); }));
  });
}

TEST_F(Capture, AHostInputMustBePinned) {
  const Model model = load(chain(2, {kCombine}, true));
  const Tensor pageable(host, random(8));
  const PinnedMemory pinned(device, 32);
  const Sizes sizes{8};
  const Captured graph(stream, [&] {
    EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"input 'a'", "not pinned"},
                      [&] { model(std::array<ingot_value, 1>{pageable}, {.stream = stream}); }));
    model.call(0, std::array{tensor_value(pinned.data(), host, int32, sizes)}, results, {.stream = stream});
  });
  const Ints values = random(8);
  std::ranges::copy(values, static_cast<std::int32_t*>(pinned.data()));
  graph.replay(stream);
  EXPECT_EQ(ints(results, 0, stream), chained(values, 2));
}

} // namespace
} // namespace ingot::test

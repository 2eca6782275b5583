// Collective steps in one process, through a route of the test's own.

#include <future>
#include <map>
#include <thread>

#include "runtime/collective_steps.hpp"

namespace ingot::test {
namespace {

/// Rank 0 of two that hold the same data. A sum is worked out as late as the contract allows, in `wait`.
struct Twins {
  [[nodiscard]] Communicator communicator(ingot_device device, std::uint64_t rank = 0, std::uint64_t size = 2) {
    const ingot_route route{sizeof(route), this, start, wait,
                            [](void* user) { ++static_cast<Twins*>(user)->released; }};
    return Communicator({.device = device, .rank = rank, .size = size, .route = &route});
  }

  static const char* start(void* user, const ingot_collective* collective) {
    Twins& self = *static_cast<Twins*>(user);
    self.events += '(';
    self.running[collective->ticket] = {collective->sends[0], collective->receives[0], collective->sends[0].shape[0]};
    return nullptr;
  }

  static const char* wait(void* user, std::uint64_t ticket, ingot_stream stream) {
    Twins& self = *static_cast<Twins*>(user);
    self.events += ')';
    auto [from, to, count] = self.running.extract(ticket).mapped();
    from.shape = &count;
    const Ints sum = combined(to_host<std::int32_t>(from, stream), 2, Ints(static_cast<std::size_t>(count)));
    check(ingot_memory_copy(to.device, to.data, sum.data(), byte_size(from), stream));
    return self.failure;
  }

  std::map<std::uint64_t, std::tuple<ingot_tensor, ingot_tensor, std::int64_t>> running;
  std::string events;
  const char* failure = nullptr;
  int released = 0;
};

/// Two sums that are open together, across kernels whose temporaries would fit in the memory of what they send.
VariantBuilder two_sums(std::int64_t limit = -1) {
  VariantBuilder v;
  const Ref a = v.input({64});
  const std::array t{v.temp(64), v.temp(64), v.temp(64), v.temp(64), v.temp(64)};
  v.add(v.combine(t[0], a, a, 64, 3));
  v.add(collective(v, kSum, {{t[0], t[1], 64}}));
  if (limit >= 0) {
    const E first = v.read_symbol("first", "'max': " + concat(limit));
    v.add(v.read(a, {first}));
  }
  v.add(v.combine(t[2], a, a, 64, 5));
  v.add(v.combine(t[3], t[2], a, 64, 7));
  v.add(collective(v, kSum, {{t[3], t[4], 64}}));
  v.add(v.combine(v.output({64}), t[1], t[4], 64, 11));
  return v;
}

Ints two_summed(const Ints& a) {
  const Ints none(a.size());
  return combined(combined(combined(a, 3, a), 2, none), 11, combined(combined(combined(a, 5, a), 7, a), 2, none));
}

TEST_P(Conformance, ACollectiveKeepsItsMemoryUntilItIsWaitedFor) {
  Twins twins;
  {
    const Model model = load(among(2, two_sums()));
    model.connect("world", twins.communicator(device), 0, 2);
    const Ints a = random(64);
    EXPECT_EQ(ints(call(model, {Tensor(device, a)})), two_summed(a));
    EXPECT_EQ(twins.events, "(())");
    EXPECT_EQ(twins.released, 0);
  }
  EXPECT_EQ(twins.released, 1);
}

TEST_P(Conformance, AFailedCollectiveLeavesNothingRunningAndANewCommunicatorMendsTheModel) {
  Twins twins{.failure = "the peer left"};
  const Model model = load(among(2, two_sums()));
  model.connect("world", twins.communicator(device), 0, 2);
  const Ints a = random(64);
  const Tensor input(device, a);
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"on 'world'", "the peer left"}, [&] { call(model, {input}); }));
  }
  EXPECT_EQ(twins.events, "(())");
  twins.failure = nullptr;
  model.connect("world", twins.communicator(device), 0, 2);
  EXPECT_EQ(ints(call(model, {input})), two_summed(a));
}

TEST_P(Conformance, OnlyACallThatStopsBetweenCollectivesFailsItsCommunicator) {
  Twins twins;
  const Model model = load(among(2, two_sums(5)));
  const Communicator communicator = twins.communicator(device);
  model.connect("world", communicator, 0, 2);
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"64"}, [&] { call(model, {Tensor(device, Ints(3))}); }));
  EXPECT_EQ(ints(call(model, {Tensor(device, Ints(64, 5))})), two_summed(Ints(64, 5)));
  EXPECT_EQ(twins.events, "()()");
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"first = 6"}, [&] { call(model, {Tensor(device, Ints(64, 6))}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"part of the way"}, [&] { call(model, {Tensor(device, Ints(64, 5))}); }));
}

TEST_P(Conformance, ACallThatHoldsACommunicatorDoesNotWaitForMemoryThatItsFollowerHolds) {
  constexpr std::int64_t kElements = 1 << 18; // of a MiB
  VariantBuilder v;
  const Ref a = v.input({64});
  const Ref sum = v.temp(4 * kElements);
  v.add(collective(v, kSum, {{a, sum, 64}}));
  v.add(v.step("host", {v.operand(sum, "r")}, "'function': 'visit', 'arguments': [], 'results': 0"));
  const E n = v.read_symbol("n");
  v.add(v.read(a, {n}));
  const Ref late = v.temp((n * kElements) + 64);
  v.add(v.copy(late, sum, 256));
  v.add(v.combine(v.output({64}), late, sum, 64, 1));

  Twins twins;
  const Model model = load(among(2, v), {.max_memory = 16U << 20U});
  model.connect("world", twins.communicator(device), 0, 2);
  const Tensor zeros(device, Ints(64));
  std::future<Results> follower;
  std::atomic<bool> armed = true;
  std::function<void()> visit = [&] {
    if (armed.exchange(false)) {
      follower = std::async(std::launch::async, [&] { return call(model, {zeros}); });
      while (model.stats().arena_bytes < 8U << 20U) {
        std::this_thread::yield();
      }
    }
  };
  const ingot_host_function run = [](void* user, const ingot_host_call*) -> const char* {
    return (*static_cast<std::function<void()>*>(user))(), nullptr;
  };
  model.register_function("visit", run, &visit);
  const Tensor nines(device, Ints(64, 9));
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"out of memory"}, [&] { call(model, {nines}); }));
  EXPECT_EQ(ints(follower.get()), Ints(64));
  EXPECT_EQ(ints(call(model, {nines})), Ints(64, 36));
}

TEST_P(Conformance, ACommunicatorMustFitThePackage) {
  Twins twins;
  const Model model = load(among(2, two_sums()));
  ASSERT_EQ(model.communicator_count(), 2);
  const ingot_communicator_info own = model.communicator(1);
  EXPECT_EQ(concat(own.name, own.world_size, own.size, own.group_count, own.ranks[1], own.only_rank), "own2121-1");

  const Communicator first = twins.communicator(device);
  EXPECT_TRUE(
      fails(INGOT_ERROR_ARGUMENT, {"'world' is not connected"}, [&] { call(model, {Tensor(device, Ints(64))}); }));
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"world of 2", "has 4"}, [&] { model.connect("world", first, 0, 4); }));
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"rank 2 is in no group"}, [&] { model.connect("world", first, 2, 2); }));
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"rank 1 of 2", "got rank 0"}, [&] { model.connect("world", first, 1, 2); }));
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"rank 0 of 1", "of 2"}, [&] { model.connect("own", first, 1, 2); }));
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"no communicator named 'tp'"}, [&] { model.connect("tp", first, 0, 2); }));
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"rank 2 of 2"}, [&] { (void)twins.communicator(device, 2); }));
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"exactly one of"}, [&] { Communicator({.device = device, .size = 1}); }));
  const ingot_nccl_id id{};
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"NCCL needs a CUDA device"},
                    [&] { Communicator({.device = host, .size = 1, .nccl_id = &id}); }));
  EXPECT_EQ(twins.events, "");
}

TEST_P(Conformance, APlanForOneRankRunsNothingUntilItKnowsItsRank) {
  Twins twins;
  PackageBuilder package;
  package.plan_fields = "'world': {'size': 2, 'rank': 1, 'communicators': [{'name': 'self', 'groups': [[0], [1]]}]}, ";
  package.entry("forward", {chain(2)});
  const Model model = load(package);
  const Ints values = random(4);
  const Tensor input(device, values);
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"depends on its rank"}, [&] { call(model, {input}); }));
  model.connect("self", twins.communicator(device, 0, 1), 1, 2);
  EXPECT_EQ(ints(call(model, {input})), chained(values, 2));
}

TEST_P(Conformance, AMalformedCollectiveIsRefused) {
  const auto refused = [&](const std::string& text, const std::string& fields, const std::string& dtype = "int32",
                           const E& count = 4, int communicator = 0, const E& offset = 16) {
    VariantBuilder v;
    const Ref both = v.temp(8);
    v.add(collective(v, fields, {{both, {both.buffer, offset}, count, dtype}}, communicator));
    Twins twins;
    return fails(INGOT_ERROR_PACKAGE, {text}, [&] {
      const Model model = load(among(2, v));
      model.connect("world", twins.communicator(device), 0, 2);
      call(model, {});
    });
  };
  EXPECT_TRUE(refused("unknown collective 'scan'", "'kind': 'scan'"));
  EXPECT_TRUE(refused("unknown reduction 'xor'", "'kind': 'all_reduce', 'reduction': 'xor'"));
  EXPECT_TRUE(refused("root", "'kind': 'broadcast', 'root': 2"));
  EXPECT_TRUE(refused("send_counts", "'kind': 'all_to_all', 'send_counts': [0], 'receive_counts': [0, 0]"));
  EXPECT_TRUE(refused("no sum of int16", kSum, "int16"));
  EXPECT_TRUE(refused("a factor needs", kSum + ", 'factor': {'value': 0}"));
  EXPECT_TRUE(refused("communicator", kSum, "int32", 4, 2));
  EXPECT_TRUE(refused("to lie inside buffer", "'kind': 'all_gather'"));
  EXPECT_TRUE(refused("overlaps", kSum, "int32", 4, 0, 8));

  for (const auto& [text, world] : {std::pair{"listed twice", "[[0, 1], [1, 2]]"}, {"groups", "[[0, 1], [2]]"}}) {
    PackageBuilder package = among(2, two_sums());
    package.plan_fields = concat("'world': {'size': 4, 'communicators': [{'name': 'w', 'groups': ", world, "}]}, ");
    EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {text}, [&] { load(package); }));
  }
  VariantBuilder early;
  early.add(collective(early, kSum, {{early.temp(4), early.temp(4), 4}}));
  PackageBuilder package = among(2, two_sums());
  package.prepare = early.json();
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"'prepare'", "no collective"}, [&] { load(package); }));
}

} // namespace
} // namespace ingot::test

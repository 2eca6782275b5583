// The NCCL path among several processes, on the stand-ins for the driver and for NCCL.

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

#include "device/small_float.hpp"
#include "fake_nccl/control.hpp"
#include "library/nccl_api.hpp"
#include "runtime/captured.hpp"
#include "runtime/collective_steps.hpp"

namespace ingot::test {
namespace {

class Nccl : public Gpu {
protected:
  void SetUp() override {
    if (fake_control("libcuda.so.1") == nullptr) {
      GTEST_SKIP() << "needs the fake driver";
    }
    void* symbol = dlsym(dlopen("libnccl.so.2", RTLD_NOW), "ingot_fake_nccl");
    ASSERT_NE(symbol, nullptr);
    fake = reinterpret_cast<fake::NcclControl* (*)()>(symbol)();
    Gpu::SetUp();
  }

  /// In the test's own process, runs the test again in one for each rank, and gives false. In those it gives true.
  bool as_ranks(int count) {
    size = count;
    if (const char* given = std::getenv("INGOT_TEST_RANK")) { // NOLINT(concurrency-mt-unsafe)
      const std::string text = given;
      rank = text[0] - '0';
      text.copy(static_cast<char*>(id.bytes), sizeof(id) - 1, 1);
      return true;
    }
    id = Communicator::new_nccl_id();
    const std::string folder = static_cast<char*>(id.bytes);
    std::string program = std::filesystem::read_symlink("/proc/self/exe");
    std::string filter = concat("--gtest_filter=Nccl.", testing::UnitTest::GetInstance()->current_test_info()->name());
    std::string brief = "--gtest_brief=1";
    std::vector<pid_t> children(static_cast<std::size_t>(count));
    for (pid_t& child : children) {
      std::string own = concat("INGOT_TEST_RANK=", &child - children.data(), folder);
      std::vector<char*> variables{own.data()};
      for (char** variable = environ; *variable != nullptr; ++variable) {
        if (!std::string_view(*variable).starts_with("GTEST_")) {
          variables.push_back(*variable);
        }
      }
      variables.push_back(nullptr);
      const std::array<char*, 4> arguments{program.data(), filter.data(), brief.data(), nullptr};
      EXPECT_EQ(posix_spawn(&child, program.c_str(), nullptr, nullptr, arguments.data(), variables.data()), 0);
    }
    for (const pid_t child : children) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0) << "rank " << std::ranges::find(children, child) - children.begin();
    }
    std::filesystem::remove_all(folder);
    return false;
  }

  [[nodiscard]] ingot_communicator_options options(double timeout = 60) const {
    return {.device = device, .rank = world_rank(), .size = world_size(), .timeout = timeout, .nccl_id = &id};
  }

  /// A communicator that the test makes itself. It waits for the other ranks for as long as they take.
  void* own_handle() {
    void* handle = nullptr;
    library::nccl::Config config;
    library::nccl::api().init(&handle, size, std::bit_cast<library::nccl::UniqueId>(id), rank, &config);
    return handle;
  }

  Communicator borrowing(void* handle, double timeout) const {
    return Communicator(
        {.device = device, .rank = world_rank(), .size = world_size(), .timeout = timeout, .nccl_comm = handle});
  }

  Model connected(const VariantBuilder& variant, const Communicator& communicator, ingot_load_options how = {}) const {
    Model model = load(among(size, variant), how);
    model.connect("world", communicator, world_rank(), world_size());
    return model;
  }

  /// Small numbers for each rank, the same in every process.
  std::vector<Ints> everyones(std::int64_t count) {
    std::vector<Ints> all;
    for (int i = 0; i < size; ++i) {
      std::ranges::for_each(all.emplace_back(random(count)), [](std::int32_t& value) { value %= 100; });
    }
    return all;
  }

  [[nodiscard]] std::uint64_t world_rank() const { return static_cast<std::uint64_t>(rank); }
  [[nodiscard]] std::uint64_t world_size() const { return static_cast<std::uint64_t>(size); }

  fake::NcclControl* fake = nullptr;
  ingot_nccl_id id{};
  int rank = 0;
  int size = 1;
};

template <class Combine> Ints folded(const std::vector<Ints>& all, Combine combine) {
  Ints result = all[0];
  for (const Ints& next : std::span(all).subspan(1)) {
    std::ranges::transform(result, next, result.begin(), combine);
  }
  return result;
}

Ints part(const Ints& whole, std::int64_t first, std::int64_t count) {
  return {whole.begin() + first, whole.begin() + first + count};
}

VariantBuilder one_sum() {
  VariantBuilder v;
  v.add(collective(v, kSum, {{v.input({4}), v.output({4}), 4}}));
  return v;
}

TEST_F(Nccl, EachCollectiveGivesWhatLoopsGive) {
  if (!as_ranks(3)) {
    return;
  }
  VariantBuilder v;
  const Ref a = v.input({6});
  const std::array out{v.output({6}),
                       v.output({6}),
                       v.output({18}),
                       v.output({2}),
                       v.output({1}),
                       v.output({6}),
                       v.output({3 * (rank + 1)})};
  v.add(collective(v, "'kind': 'all_reduce', 'reduction': 'max'", {{a, out[0], 6}}));
  v.add(v.fill(out[1], 24, 0));
  v.add(collective(v, "'kind': 'reduce', 'reduction': 'product', 'root': 1", {{a, out[1], 6}}));
  v.add(collective(v, "'kind': 'all_gather'", {{a, out[2], 6}}));
  v.add(collective(v, "'kind': 'reduce_scatter', 'reduction': 'sum'", {{a, out[3], 2}, {a, out[4], 1}}));
  v.add(collective(v, "'kind': 'broadcast', 'root': 2", {{a, out[5], 6}}));
  const std::string counts = concat(v.ids({1, 2, 3}), ", 'receive_counts': ", v.ids({rank + 1, rank + 1, rank + 1}));
  v.add(collective(v, "'kind': 'all_to_all', 'send_counts': " + counts, {{a, out[6], 0}}));

  const std::vector<Ints> all = everyones(6);
  const Ints sum = folded(all, std::plus());
  Ints gathered;
  Ints exchanged;
  for (const Ints& data : all) {
    std::ranges::copy(data, std::back_inserter(gathered));
    std::ranges::copy(part(data, rank * (rank + 1) / 2, rank + 1), std::back_inserter(exchanged));
  }
  {
    const Results results = call(connected(v, Communicator(options())), {Tensor(device, all[world_rank()])});
    EXPECT_EQ(ints(results, 0), folded(all, [](int x, int y) { return std::max(x, y); }));
    EXPECT_EQ(ints(results, 1), rank == 1 ? folded(all, std::multiplies()) : Ints(6));
    EXPECT_EQ(ints(results, 2), gathered);
    EXPECT_EQ(ints(results, 3), part(sum, std::int64_t{2} * rank, 2));
    EXPECT_EQ(ints(results, 4), part(sum, rank, 1));
    EXPECT_EQ(ints(results, 5), all[2]);
    EXPECT_EQ(ints(results, 6), exchanged);
  }
  EXPECT_EQ(fake->groups, 6);
  EXPECT_EQ(fake->communicators, 0);
  EXPECT_EQ(fake->aborts, 0);
}

TEST_F(Nccl, CollectivesKeepTheirOrderAmongGraphsThatOnlySomeRanksUse) {
  if (!as_ranks(2)) {
    return;
  }
  // The first collective waits for a long chain and the second for nothing, and each feeds kernels of its own.
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n});
  Ref last = a;
  const auto extend = [&] {
    for (int i = 0; i < 4; ++i) {
      const Ref next = v.temp(n);
      v.add(v.combine(next, std::exchange(last, next), a, n, 3));
    }
  };
  extend();
  const Ref late = v.temp(n);
  const Ref early = v.temp(n);
  v.add(collective(v, kSum, {{last, late, n}}));
  v.add(collective(v, "'kind': 'broadcast', 'root': 1", {{a, early, n}}));
  last = a;
  extend();
  const Ref both = v.temp(n);
  v.add(v.combine(both, late, early, n, 5));
  v.add(v.combine(v.output({n}), both, last, n, 7));

  const Model model = connected(v, Communicator(options()), {.no_graphs = world_rank()});
  const Stream stream(device);
  for (const std::int64_t count : {5, 5, 9, 0, 5}) {
    const std::vector<Ints> all = everyones(count);
    const Ints sum = combined(chained(all[0], 4), 1, chained(all[1], 4));
    const Results results = call(model, {Tensor(device, all[world_rank()])}, {.stream = stream.get()});
    EXPECT_EQ(ints(results), combined(combined(sum, 5, all[1]), 7, chained(all[world_rank()], 4)));
  }
  EXPECT_EQ(model.stats().graph_builds != 0, rank == 0);
}

TEST_F(Nccl, AKernelRunsWhileACollectiveIsOpen) {
  if (!as_ranks(2)) {
    return;
  }
  // The second collective is the test's own, which looks at the stream at that point of the call.
  VariantBuilder v;
  const Ref a = v.input({4});
  const Ref sum = v.temp(4);
  const Ref beside = v.temp(4);
  v.add(collective(v, kSum, {{a, sum, 4}}));
  v.add(v.combine(beside, a, a, 4, 3));
  v.add(collective(v, kSum, {{beside, v.temp(4), 4}}, 1));
  v.add(v.combine(v.output({4}), sum, beside, 4, 2));

  std::pair<Ints, int> seen;
  std::function look = [&](const ingot_collective& at) {
    seen.first = to_host<std::int32_t>(at.sends[0], at.stream);
    seen.second = fake->groups;
  };
  const ingot_route route{sizeof(route), &look,
                          [](void* user, const ingot_collective* at) -> const char* {
                            return (*static_cast<decltype(look)*>(user))(*at), nullptr;
                          },
                          [](void*, std::uint64_t, ingot_stream) -> const char* { return nullptr; }};
  const Model model = connected(v, Communicator(options()));
  model.connect("own", Communicator({.device = device, .size = 1, .route = &route}), world_rank(), world_size());
  const std::vector<Ints> all = everyones(4);
  const Ints own = chained(all[world_rank()], 1);
  EXPECT_EQ(ints(call(model, {Tensor(device, all[world_rank()])})), combined(folded(all, std::plus()), 2, own));
  EXPECT_EQ(seen, std::pair(own, 0));
}

TEST_F(Nccl, EachRankMultipliesByItsOwnFactor) {
  if (!as_ranks(2)) {
    return;
  }
  VariantBuilder v;
  const Ref x = v.input({2}, "'dtype': 'bfloat16'");
  v.scalar_input("{'kind': 'float'}");
  const E factor = v.symbol("f", "'kind': 'scalar', 'input': 1", "'float': true");
  const Ref stored = v.temp(1);
  const std::string by_value = concat(", 'reduction': 'sum', 'factor': {'value': ", v.id(factor), "}");
  v.add(collective(v, "'kind': 'all_reduce'" + by_value, {{x, v.output({2}, "bfloat16"), 2, "bfloat16"}}));
  v.add(collective(v, "'kind': 'reduce_scatter'" + by_value, {{x, v.output({1}, "bfloat16"), 1, "bfloat16"}}));
  // A kernel of the same call writes this factor, so it can be read only while the collective runs.
  v.add(v.store(stored, factor, kStoreBF16));
  v.add(collective(v, kSum, {{x, v.output({2}, "bfloat16"), 2, "bfloat16"}}, 0, &stored));

  const auto halves = [](const std::vector<double>& values) {
    std::vector<std::uint16_t> bits;
    std::ranges::transform(values, std::back_inserter(bits),
                           [](double value) { return static_cast<std::uint16_t>(encode(device::kBFloat16, value)); });
    return bits;
  };
  const Model model = connected(v, Communicator(options()));
  const Tensor input(device, halves({rank == 0 ? 3.0 : 5.0, rank == 0 ? -8.0 : 1.0}), {2}, bfloat16);
  for (const double scale : {0.5, 4.0}) {
    const Results results = call(model, {input, float_value(scale * (rank + 1))});
    const std::vector<double> sums{scale * (3 + 10), scale * (-8 + 2)};
    EXPECT_EQ(to_host<std::uint16_t>(results.tensor(0)), halves(sums));
    EXPECT_EQ(to_host<std::uint16_t>(results.tensor(1)), halves({sums[world_rank()]}));
    EXPECT_EQ(to_host<std::uint16_t>(results.tensor(2)), halves(sums));
  }
  EXPECT_EQ(fake->operators, 0);
}

TEST_F(Nccl, AFactorOfZeroOrOneKeepsTheOperatorThatOtherRanksUse) {
  if (!as_ranks(3)) {
    return;
  }
  VariantBuilder v;
  const std::string fields = concat(kSum, ", 'factor': {'value': ", v.id({"float", {}, concat(rank, ".0")}), "}");
  v.add(collective(v, fields, {{v.input({1}, "'dtype': 'float32'"), v.output({1}, "float32"), 1, "float32"}}));
  const Results results =
      call(connected(v, Communicator(options())), {Tensor(device, std::vector{5.0F}, {1}, float32)});
  EXPECT_EQ(to_host<float>(results.tensor(0)), std::vector{15.0F});
}

TEST_F(Nccl, ATimeoutIsAnErrorWhileTheCallersGraphLives) {
  if (!as_ranks(2)) {
    return;
  }
  void* handle = own_handle();
  std::optional model = connected(one_sum(), borrowing(handle, 0.2));
  if (rank == 1) {
    model.reset();
    library::nccl::api().destroy(handle);
    return;
  }
  const Stream stream(device);
  const Tensor input(device, random(4));
  Results results;
  {
    const Captured graph(stream.get(),
                         [&] { model->call(0, std::array<ingot_value, 1>{input}, results, {.stream = stream.get()}); });
    EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"timeout of 0.2 s"}, [&] { call(*model, {input}); }));
    model.reset();
  }
  EXPECT_TRUE(eventually([&] { return fake->communicators == 0; }));
}

TEST_F(Nccl, TheCallersGraphOutlivesTheModelAndItsCommunicator) {
  if (!as_ranks(2)) {
    return;
  }
  const Stream stream(device);
  const std::vector<Ints> all = everyones(4);
  const Tensor input(device, all[world_rank()]);
  Results results;
  {
    std::optional model = connected(one_sum(), Communicator(options()));
    const Captured graph(stream.get(),
                         [&] { model->call(0, std::array<ingot_value, 1>{input}, results, {.stream = stream.get()}); });
    model.reset();
    graph.replay(stream.get());
    EXPECT_EQ(ints(results, 0, stream.get()), folded(all, std::plus()));
    EXPECT_EQ(fake->communicators, 1);
  }
  EXPECT_TRUE(eventually([&] { return fake->communicators == 0; }));
  EXPECT_EQ(fake->aborts, 0);
}

TEST_F(Nccl, WhatAnAbortLeftBehindReachesNoOtherGroup) {
  if (!as_ranks(2)) {
    return;
  }
  VariantBuilder v;
  const Ref sum = v.temp(4);
  v.add(collective(v, kSum, {{v.input({4}), sum, 4}}));
  v.add(collective(v, kSum, {{sum, v.output({4}), 4}}, 1));
  int started = 0;
  const ingot_route route{
      sizeof(route), &started,
      [](void* user, const ingot_collective*) -> const char* { return ++*static_cast<int*>(user), nullptr; },
      [](void*, std::uint64_t, ingot_stream) -> const char* { return nullptr; }};
  void* handle = own_handle();
  std::optional model = connected(v, borrowing(handle, 0.2));
  model->connect("own", Communicator({.device = device, .size = 1, .route = &route}), world_rank(), world_size());
  if (rank == 0) {
    const Tensor input(device, random(4));
    EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"timeout of 0.2 s"}, [&] { call(*model, {input}); }));
    EXPECT_EQ(started, 0);
  } else {
    model.reset();
    library::nccl::api().destroy(handle);
  }
}

TEST_F(Nccl, APeerThatDiesGivesAnErrorInThatCall) {
  if (!as_ranks(2)) {
    return;
  }
  void* handle = own_handle();
  const std::vector<Ints> all = everyones(4);
  const Tensor input(device, all[world_rank()]);
  EXPECT_EQ(ints(call(connected(one_sum(), borrowing(handle, 60)), {input})), folded(all, std::plus()));
  EXPECT_EQ(fake->communicators, 1);
  if (rank == 1) {
    _exit(HasFailure() ? 1 : 0);
  }
  const Communicator communicator = borrowing(handle, 0.2);
  const Model model = connected(one_sum(), communicator);
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"on 'world'", "timeout of 0.2 s"}, [&] { call(model, {input}); }));
  }
  EXPECT_TRUE(communicator.failed());
  EXPECT_EQ(fake->aborts, 1);
  EXPECT_EQ(ints(call(load(chain(3)), {input})), chained(all[0], 3));
}

TEST_F(Nccl, AnErrorFromNcclEndsTheWaitLongBeforeTheTimeout) {
  if (!as_ranks(2)) {
    return;
  }
  void* handle = own_handle();
  const Model model = connected(one_sum(), borrowing(handle, 1e6));
  fake->peer_lost = true;
  if (rank == 0) {
    const Tensor input(device, random(4));
    EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"remote error"}, [&] { call(model, {input}); }));
  } else {
    library::nccl::api().destroy(handle);
  }
}

TEST_F(Nccl, APeerThatNeverComesGivesAnError) {
  if (as_ranks(2) && rank == 0) {
    EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"timeout of 0.2 s"}, [&] { Communicator{options(0.2)}; }));
    EXPECT_EQ(fake->communicators, 0);
  }
}

TEST_F(Nccl, AHandleOfAnotherSizeIsRefused) {
  if (!as_ranks(1)) {
    return;
  }
  void* handle = own_handle();
  size = 2;
  EXPECT_TRUE(fails(INGOT_ERROR_ARGUMENT, {"rank 0 of 2", "got rank 0 of 1"}, [&] { borrowing(handle, 1); }));
  library::nccl::api().destroy(handle);
}

} // namespace
} // namespace ingot::test

// The batcher on every device, and the server over a GPU whose context is lost.

#include <ingot/ingot_batch.hpp>

#include <future>
#include <latch>

#include "api/batchers.hpp"
#include "runtime/fixture.hpp"
#include "serve/service.hpp"

namespace ingot::test {
namespace {

/// Gives 4 * a for a matrix whose rows are joined, and whose columns are padded with 9. With `gate`, it first calls the
/// host function of that name; with `checked`, it refuses a negative element.
PackageBuilder padded_package(bool gate, bool checked = false) {
  VariantBuilder v;
  const E rows = v.size("rows", 0, 0, "'min': 1, 'max': 8");
  const E columns = v.size("columns", 0, 1);
  const Ref a = v.input({rows, columns});
  if (gate) {
    v.add(v.step("host", {},
                 concat("'function': 'gate', 'results': 0, 'arguments': [{'int': ", v.id(rows),
                        "}, {'int': ", v.id(columns), "}]")));
  }
  if (checked) {
    v.add(v.refuse(a, rows * columns));
  }
  v.add(v.combine(v.output({rows, columns}), a, a, rows * columns, 3));
  PackageBuilder package;
  package.entry_fields =
      "'batching': {'inputs': [{'axis': 0, 'padded': [1], 'filler': [9]}], 'outputs': [0], 'rows': 0, 'tokens': [0]}, ";
  package.entry("forward", {v});
  return package;
}

Ints ask(const Batcher& batcher, Ints values, std::int64_t rows = 1) {
  const Sizes shape{rows, std::ssize(values) / rows};
  Reply reply;
  batcher.call(std::array{tensor_value(values.data(), host, int32, shape)}, reply);
  return {reply.elements<std::int32_t>(0).begin(), reply.elements<std::int32_t>(0).end()};
}

/// A batcher whose first call stays in the model until it is let go, so that a test decides what waits meanwhile.
class Held {
public:
  Held(const Model& model, const batch::Policy& policy) : batcher(*model.get()->model, 0, policy) {
    model.register_function("gate", gate, this);
    send(1, 1);
    entered_.wait();
  }

  /// Returns once the request is in the queue, or has run.
  void send(std::int64_t rows, std::int64_t columns) {
    const std::size_t before = batcher.waiting();
    const auto& answer = answers_.emplace_back(std::async(std::launch::async, [this, shape = Sizes{rows, columns}] {
      Ints values(static_cast<std::size_t>(shape[0] * shape[1]));
      const std::array inputs{tensor_value(values.data(), host, int32, shape)};
      batch::Request request;
      request.inputs = inputs;
      request.place = [](std::size_t, ingot_tensor&) {};
      batcher.call(request);
    }));
    while (answers_.size() > 1 && batcher.waiting() == before &&
           answer.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    }
  }
  /// Waits for the last request while the first is still held.
  void await_last() {
    std::future<void> last = std::move(answers_.back());
    answers_.pop_back();
    last.get();
  }
  /// The sizes of each call after the first.
  std::vector<Sizes> release() {
    released_.count_down();
    std::ranges::for_each(answers_, [](std::future<void>& answer) { answer.get(); });
    return {calls_.begin() + 1, calls_.end()};
  }

  batch::Batcher batcher;

private:
  static const char* gate(void* user, const ingot_host_call* call) {
    Held& held = *static_cast<Held*>(user);
    held.calls_.push_back({call->arguments[0].as.integer, call->arguments[1].as.integer});
    if (held.calls_.size() == 1) {
      held.entered_.count_down();
      held.released_.wait();
    }
    return nullptr;
  }

  std::latch entered_{1};
  std::latch released_{1};
  std::vector<Sizes> calls_;
  std::vector<std::future<void>> answers_;
};

constexpr std::chrono::hours kForever{1};
using Calls = std::vector<Sizes>;

TEST_P(Conformance, ThreadsGetTheirOwnRowsFromABatcher) {
  const Batcher batcher(load(padded_package(false)));
  const auto work = [&](std::int32_t thread) {
    for (std::int32_t step = 0; step < 40; ++step) {
      const std::int32_t rows = 1 + (step % 3);
      Ints values(static_cast<std::size_t>(rows * ((thread + step) % 7)));
      std::iota(values.begin(), values.end(), (1000 * thread) + step);
      EXPECT_EQ(ask(batcher, values, rows), combined(values, 3, values));
    }
  };
  std::vector<std::future<void>> threads(6);
  std::ranges::generate(threads, [&, thread = 0]() mutable { return std::async(std::launch::async, work, thread++); });
  threads.clear();
  EXPECT_EQ(batcher.stats().requests, 240);
  EXPECT_TRUE(fails(INGOT_ERROR_INPUT, {"rows = 9"}, [&] { ask(batcher, Ints(9), 9); }));
}

TEST_P(Conformance, ABatchStaysWithinItsRowsAndTokens) {
  const Model model = load(padded_package(true));
  Held held(model, {.max_batch = 4, .max_tokens = 100, .max_delay = kForever, .streams = 1});
  for (const Sizes& sizes : Calls{{1, 2}, {1, 60}, {2, 3}, {1, 20}, {6, 1}, {1, 4}, {1, 45}}) {
    held.send(sizes[0], sizes[1]);
  }
  // The oldest always goes, with those nearest in length that fit. One over a limit goes alone.
  EXPECT_EQ(held.release(), (Calls{{4, 4}, {1, 60}, {2, 45}, {6, 1}}));
}

TEST_P(Conformance, ABatchBesideARunningOneWaitsUntilItIsFull) {
  const Model model = load(padded_package(true));
  Held held(model, {.max_batch = 3, .max_delay = kForever, .streams = 2});
  held.send(1, 5);
  held.send(2, 7);
  held.await_last();
  held.send(1, 2);
  EXPECT_EQ(held.release(), (Calls{{3, 7}, {1, 2}}));
}

TEST_P(Conformance, ABatchBesideARunningOneStartsAfterTheDelay) {
  const Model model = load(padded_package(true));
  Held held(model, {.max_delay = std::chrono::milliseconds(2), .streams = 2});
  held.send(1, 5);
  held.await_last();
  EXPECT_EQ(held.release(), (Calls{{1, 5}}));
}

TEST_P(Conformance, AFullQueueRefusesTheNewestRequest) {
  const Model model = load(padded_package(true));
  Held held(model, {.streams = 1, .max_queue = 1});
  held.send(1, 2);
  held.send(1, 3);
  EXPECT_THROW(held.await_last(), batch::QueueFull);
  EXPECT_EQ(held.release(), (Calls{{1, 2}}));
}

TEST_F(Gpu, ABatchMixesTheHostWithTheDeviceAndKeepsAFailureToItsRequest) {
  if (std::stoi(info.target + 3) < 90) {
    GTEST_SKIP() << "needs sm_90";
  }
  const Model model = load(padded_package(false, true));
  run::Model& inner = *model.get()->model;
  std::vector<Ints> values{{1, 2, 3, 4}, {5, -6}, {7, 8, 9, 10, 11, 12}, {13, 14}};
  std::deque<Tensor> tensors;
  std::vector<ingot_value> inputs;
  std::vector<Ints> on_host(values.size(), Ints(6));
  std::deque<Memory> on_device;
  std::vector<batch::Request> requests(values.size());
  inputs.reserve(values.size());
  batch::Admission admission(inner, 0);
  std::optional<batch::Group> group;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Sizes shape{2, std::ssize(values[i]) / 2};
    requests[i].inputs = {&inputs.emplace_back(tensors.emplace_back(i % 2 == 0 ? device : host, values[i], shape)), 1};
    void* const place = on_device.emplace_back(device, 24).data();
    requests[i].place = [&, i, place](std::size_t, ingot_tensor& output) {
      output.data = i < 2 ? on_host[i].data() : place;
      output.device = i < 2 ? host : device;
    };
    admission.admit(requests[i]);
    ASSERT_TRUE(group ? group->add(requests[i], batch::Limits(inner.plan().entries[0], 8, 100))
                      : (group.emplace(inner.plan().entries[0], requests[i]), true));
  }
  batch::Counters counters;
  batch::Lane(inner, 0, counters, false).run(*group);
  EXPECT_THROW(std::rethrow_exception(requests[1].error), Error);
  for (const std::size_t i : {0, 2, 3}) {
    ASSERT_FALSE(requests[i].error);
    EXPECT_EQ(to_host<std::int32_t>(requests[i].outputs[0].as.tensor), combined(values[i], 3, values[i]));
  }
  EXPECT_EQ(counters.calls, 2);
  EXPECT_FALSE(counters.lost);
}

TEST_F(Gpu, AServerThatLosesItsContextIsNoLongerLive) {
  fake::Control* fake = fake_control("libcuda.so.1");
  if (fake == nullptr) {
    GTEST_SKIP() << "needs the fake driver";
  }
  const serve::Settings settings;
  serve::Repository repository({"m.ingot"}, [&](const std::string&) { return load(padded_package(false)); }, {}, false);
  serve::Service service(settings, repository);
  const auto status = [&](std::string_view method, std::string_view target) {
    serve::Share share(service.site().budget);
    try {
      service.site().handle(
          {method, target, R"({"inputs":[{"name":"a","datatype":"INT32","shape":[1,1],"data":[2]}]})", {}, share});
      return 200;
    } catch (const std::exception&) {
      return serve::current_refusal().status();
    }
  };
  // A failure that passes is that request's alone.
  fake->fail("cuMemcpyAsync", 1);
  EXPECT_EQ(status("POST", "/v2/models/m/infer"), 500);
  EXPECT_EQ(status("POST", "/v2/models/m/infer"), 200);
  EXPECT_EQ(status("GET", "/v2/health/live"), 200);
  fake->before = [&](const std::string&) { fake->fail("cuStreamSynchronize", 700); };
  EXPECT_EQ(status("POST", "/v2/models/m/infer"), 503);
  fake->before = nullptr;
  fake->fail("", 0);
  EXPECT_EQ(status("GET", "/v2/health/live"), 503);
  EXPECT_TRUE(service.lost());
}

} // namespace
} // namespace ingot::test

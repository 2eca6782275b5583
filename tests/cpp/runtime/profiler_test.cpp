#include "run/profiler.hpp"

#include "api/boundary.hpp"
#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

TEST_P(Conformance, AProfilerTimesEveryStepAndChangesNoResult) {
  // More steps than the profiler holds back at once.
  const Model model = load(chain(150));
  const Ints values = random(40);
  const Tensor input(device, values);
  const Stream stream(device);
  run::Model& runtime = *model.get()->model;
  run::Profiler profiler(runtime.environment().device);
  EXPECT_GE(profiler.empty_step(stream.get()), 0);

  runtime.set_profiler(&profiler);
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(ints(call(model, {input}, {.stream = stream.get()}), 0, stream.get()), chained(values, 150));
    const std::vector<run::Sample> samples = profiler.take();
    const std::vector<Step>& steps = runtime.plan().entries[0].variants[0].steps;
    ASSERT_EQ(samples.size(), steps.size());
    for (std::size_t step = 0; step < steps.size(); ++step) {
      EXPECT_EQ(samples[step].step, &steps[step]);
      EXPECT_GT(samples[step].microseconds, 0);
    }
    EXPECT_EQ(samples.back().bytes, 3 * 40 * 4);
  }
  EXPECT_EQ(model.stats().graph_builds, 0);

  runtime.set_profiler(nullptr);
  EXPECT_EQ(ints(call(model, {input})), chained(values, 150));
  EXPECT_TRUE(profiler.take().empty());
  EXPECT_EQ(model.stats().graph_builds != 0, device.type == INGOT_DEVICE_CUDA);
}

} // namespace
} // namespace ingot::test

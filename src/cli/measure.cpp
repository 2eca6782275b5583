#include "cli/measure.hpp"

#include <algorithm>
#include <chrono>

#include "api/boundary.hpp"

namespace ingot::cli {
namespace {

constexpr std::uint64_t kDefaultCalls = 21;

/// Profiles a model's calls for as long as it lives.
class Attached {
public:
  Attached(run::Model& model, run::Profiler& profiler) : model_(model) { model.set_profiler(&profiler); }
  Attached(const Attached&) = delete;
  Attached& operator=(const Attached&) = delete;
  ~Attached() { model_.set_profiler(nullptr); }

private:
  run::Model& model_;
};

/// The element in the middle by `key`, or the lower of the two.
template <class Item, class Key = std::identity> Item median(std::vector<Item> items, Key key = {}) {
  const auto middle = items.begin() + ((std::ssize(items) - 1) / 2);
  std::ranges::nth_element(items, middle, {}, key);
  return std::move(*middle);
}

double time_whole_calls(Call& call, std::uint64_t warmup, std::size_t count) {
  for (std::uint64_t i = 0; i < warmup; ++i) {
    call.run();
  }
  std::vector<double> times(count);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    call.run();
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  return median(std::move(times));
}

std::map<const Step*, StepCost> add_up(const std::vector<run::Sample>& samples) {
  std::map<const Step*, StepCost> costs;
  for (const run::Sample& sample : samples) {
    StepCost& cost = costs.try_emplace(sample.step, sample).first->second;
    if (cost.runs++ != 0) {
      cost.total.microseconds += sample.microseconds;
      cost.total.bytes += sample.bytes;
      if (cost.total.flops && sample.flops) {
        *cost.total.flops += *sample.flops;
      }
    }
  }
  return costs;
}

} // namespace

double Measurement::microseconds(const Step& step) const {
  const auto found = costs.find(&step);
  return found != costs.end() ? found->second.total.microseconds : 0;
}

Measurement measure(const Model& model, Call& call, const Options& options) {
  Measurement found{.calls = options.iterations.value_or(kDefaultCalls)};
  found.call_microseconds = time_whole_calls(call, options.warmup, found.calls);
  run::Model& runtime = *model.get()->model;
  found.variant_index = call.results().variant();
  found.variant = &runtime.plan().entries[model.find_entry(call.entry())].variants[found.variant_index];

  run::Profiler profiler(runtime.environment().device);
  found.empty_step_microseconds = profiler.empty_step(call.stream());
  const Attached attached(runtime, profiler);
  // The first call makes the timer's events, and is each kernel's first launch outside a graph.
  call.run();
  profiler.take();

  std::vector<std::pair<double, std::vector<run::Sample>>> calls(found.calls);
  std::map<const Step*, std::vector<double>> times;
  for (auto& [sum, samples] : calls) {
    call.run();
    samples = profiler.take();
    if (call.results().variant() != found.variant_index) {
      fail(Fault::argument, "expected every timed call to run one variant, got variants ", found.variant_index, " and ",
           call.results().variant(), ", since the model's state chooses them. More --warmup may settle it");
    }
    for (const auto& [step, cost] : add_up(samples)) {
      sum += times[step].emplace_back(cost.total.microseconds);
    }
  }
  found.typical = median(std::move(calls), [](const auto& one) { return one.first; }).second;
  found.costs = add_up(found.typical);
  for (auto& [step, cost] : found.costs) {
    cost.total.microseconds = median(times[step]);
  }
  return found;
}

} // namespace ingot::cli

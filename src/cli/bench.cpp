#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <numeric>

#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/call.hpp"
#include "cli/units.hpp"

namespace ingot::cli {
namespace {

using Clock = std::chrono::steady_clock;

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

double time_call(Call& call) {
  const Clock::time_point start = Clock::now();
  call.run();
  return microseconds_since(start);
}

/// In ascending order.
std::vector<double> time_calls(Call& call, const Options& options) {
  for (std::uint64_t i = 0; i < options.warmup; ++i) {
    call.run();
  }
  std::vector<double> times;
  double total = 0;
  while (options.iterations ? times.size() < *options.iterations : times.size() < 10 || total < 1e6) {
    total += times.emplace_back(time_call(call));
  }
  std::ranges::sort(times);
  return times;
}

/// By nearest rank, so that it is a time which some call took.
double percentile(const std::vector<double>& sorted, std::size_t percent) {
  return sorted[(sorted.size() * percent + 99) / 100 - 1];
}

} // namespace

void bench(const Options& options) {
  const Clock::time_point start = Clock::now();
  const Model model = load_model(options);
  const double load = microseconds_since(start);
  Call call(model, options);
  const double first = time_call(call);
  const std::vector<double> times = time_calls(call, options);
  const double mean = std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size());

  struct Figure {
    const char* key;
    const char* label;
    double microseconds;
  };
  const auto figures = std::to_array<Figure>({{"median_us", "median", percentile(times, 50)},
                                              {"p99_us", "p99", percentile(times, 99)},
                                              {"mean_us", "mean", mean},
                                              {"min_us", "min", times.front()},
                                              {"max_us", "max", times.back()},
                                              {"first_call_us", "first call", first},
                                              {"load_us", "load", load}});
  auto device = sized<ingot_device_info>();
  check(ingot_device_describe(model.device(), &device));
  const ingot_stats stats = model.stats();
  const bool graphs = stats.graph_builds != 0;

  if (options.json) {
    std::cout << R"({"entry": )" << json_quote(plain_text(call.entry())) << R"(, "device": )" << json_quote(device.name)
              << R"(, "product": )" << json_quote(plain_text(device.product)) << R"(, "target": )"
              << json_quote(plain_text(model.info().target)) << R"(, "graphs": )" << std::boolalpha << graphs
              << R"(, "iterations": )" << times.size() << std::fixed << std::setprecision(3);
    for (const Figure& figure : figures) {
      std::cout << ", \"" << figure.key << "\": " << figure.microseconds;
    }
    std::cout << R"(, "weight_bytes": )" << stats.weight_bytes << R"(, "arena_bytes": )" << stats.arena_bytes << "}\n";
    return;
  }
  std::cout << plain_text(concat(call.entry(), " on ", device.name, " (", device.product, "): ", times.size(), " calls",
                                 graphs ? ", with graphs" : ""))
            << '\n';
  for (const Figure& figure : figures) {
    std::cout << "  " << std::left << std::setw(11) << figure.label << std::right << std::setw(12)
              << print_time(figure.microseconds) << '\n';
  }
}

} // namespace ingot::cli

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <set>

#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/destination.hpp"
#include "cli/flow.hpp"
#include "cli/measure.hpp"
#include "cli/peers.hpp"
#include "cli/units.hpp"
#include "plan/print.hpp"

namespace ingot::cli {
namespace {

struct Profile {
  std::string entry;
  ingot_device_info device = sized<ingot_device_info>();
  Measurement measured;
  std::vector<const StepCost*> steps; ///< in the plan's order
  std::set<const Step*> critical;
  double sum = 0;
  double critical_sum = 0;
};

Profile make_profile(const Model& model, const Options& options) {
  Call call(model, options);
  Profile profile{.entry = call.entry(), .measured = measure(model, call, options)};
  check(ingot_device_describe(model.device(), &profile.device));
  const Measurement& measured = profile.measured;
  const Flow flow = make_flow(*measured.variant);
  for (const std::size_t node : critical_path(flow, [&](const Step& step) { return measured.microseconds(step); })) {
    profile.critical.insert(flow.nodes[node].step);
  }
  for_each_step(measured.variant->steps, [&](const Step& step) {
    if (const auto found = measured.costs.find(&step); found != measured.costs.end()) {
      profile.steps.push_back(&found->second);
      profile.sum += measured.microseconds(step);
      profile.critical_sum += profile.critical.contains(&step) ? measured.microseconds(step) : 0;
    }
  });
  return profile;
}

std::string kernel_of(const run::Sample& sample) {
  if (sample.kind == device::Launch::Kind::library) {
    const auto is_cudnn = [](const Alternative& one) { return std::holds_alternative<CudnnCall>(one.call); };
    return std::ranges::any_of(std::get<LaunchStep>(sample.step->action).alternatives, is_cudnn) ? "cuDNN" : "cuBLASLt";
  }
  return sample.kernel != nullptr ? sample.kernel->name : "";
}

std::string quote(std::string_view text) { return json_quote(plain_text(text)); }

std::string number(std::optional<double> value, int digits) {
  return value && std::isfinite(*value) ? concat(std::fixed, std::setprecision(digits), *value) : "null";
}

/// The members that the JSON and the trace have in common.
std::string details(const run::Sample& sample, const Profile& profile) {
  return concat(R"("source": )", quote(sample.step->source), R"(, "kernel": )", quote(kernel_of(sample)),
                R"(, "config": )", quote(sample.kernel != nullptr ? sample.kernel->config : ""), R"(, "bytes": )",
                number(sample.bytes, 0), R"(, "flops": )", number(sample.flops, 0), R"(, "critical": )", std::boolalpha,
                profile.critical.contains(sample.step));
}

void print_json(const Profile& profile) {
  const Measurement& measured = profile.measured;
  std::cout << R"({"entry": )" << quote(profile.entry) << R"(, "variant": )" << measured.variant_index
            << R"(, "device": )" << quote(profile.device.name) << R"(, "product": )" << quote(profile.device.product)
            << R"(, "iterations": )" << measured.calls << R"(, "call_us": )" << number(measured.call_microseconds, 3)
            << R"(, "steps_us": )" << number(profile.sum, 3) << R"(, "critical_us": )"
            << number(profile.critical_sum, 3) << R"(, "empty_step_us": )"
            << number(measured.empty_step_microseconds, 3) << R"(, "steps": [)";
  for (const StepCost* cost : profile.steps) {
    const run::Sample& total = cost->total;
    std::cout << (cost == profile.steps.front() ? "\n" : ",\n") << R"( {"name": )" << quote(total.step->name)
              << R"(, "op": )" << quote(op_name(*total.step)) << R"(, "runs": )" << cost->runs << R"(, "us": )"
              << number(total.microseconds, 3) << ", " << details(total, profile) << '}';
  }
  std::cout << "]}\n";
}

void print_table(const Profile& profile) {
  const Measurement& measured = profile.measured;
  std::cout << plain_text(concat(profile.entry, " on ", profile.device.name, " (", profile.device.product,
                                 "): medians of ", measured.calls, " calls"))
            << "\n\n        time   share    bandwidth       FLOP rate  step\n";
  std::vector<const StepCost*> steps = profile.steps;
  std::ranges::stable_sort(steps, std::greater(), [](const StepCost* cost) { return cost->total.microseconds; });
  for (const StepCost* cost : steps) {
    const run::Sample& total = cost->total;
    const std::string kernel = kernel_of(total);
    std::cout << (profile.critical.contains(total.step) ? '*' : ' ') << std::setw(11) << print_time(total.microseconds)
              << std::setw(7) << number(profile.sum > 0 ? 100 * total.microseconds / profile.sum : 0, 1) << '%'
              << std::setw(13) << print_rate(total.bytes, total.microseconds, "B/s") << std::setw(16)
              << (total.flops ? print_rate(*total.flops, total.microseconds, "FLOP/s") : "") << "  "
              << plain_text(concat(total.step->name,
                                   kernel.empty() || kernel == total.step->name ? "" : " [" + kernel + "]",
                                   cost->runs > 1 ? concat(", ", cost->runs, " runs") : "",
                                   total.step->source.empty() ? "" : "  " + total.step->source))
              << '\n';
  }
  std::cout << '\n';
  for (const auto& [microseconds, label] :
       {std::pair{profile.sum, "all steps, one at a time"}, std::pair{profile.critical_sum, "the critical path (*)"},
        std::pair{measured.empty_step_microseconds, "timing's own part in each step"},
        std::pair{measured.call_microseconds, "a whole call, as it is served"}}) {
    std::cout << std::setw(12) << print_time(microseconds) << "  " << label << '\n';
  }
}

/// In the JSON trace format that Perfetto reads. Steps follow one another, without the gaps that timing them made.
void write_trace(const Profile& profile, const std::string& path) {
  std::ofstream file(path);
  file << kTraceStart << quote(profile.device.product) << "}},\n"
       << R"( {"ph": "M", "pid": 1, "tid": 1, "name": "thread_name", "args": {"name": )" << quote(profile.entry)
       << "}}";
  double now = 0;
  for (const run::Sample& sample : profile.measured.typical) {
    // Whole nanoseconds, or rounding would make neighbours overlap.
    const double nanoseconds = std::round(1000 * sample.microseconds);
    file << ",\n"
         << R"( {"ph": "X", "pid": 1, "tid": 1, "name": )" << quote(sample.step->name) << R"(, "cat": )"
         << quote(op_name(*sample.step)) << R"(, "ts": )" << number(now / 1000, 3) << R"(, "dur": )"
         << number(nanoseconds / 1000, 3) << R"(, "args": {)" << details(sample, profile) << "}}";
    now += nanoseconds;
  }
  if (!(file << "]}\n" << std::flush)) {
    fail(Fault::package, "--trace: cannot write ", path);
  }
}

} // namespace

void profile(const Options& options) {
  if (!options.trace.empty()) {
    check_destination("--trace", options.trace, FileKind::trace, options);
  }
  const Model model = load_model(options);
  stand_in_for_peers(model);
  const Profile found = make_profile(model, options);
  if (!options.trace.empty()) {
    check_destination("--trace", options.trace, FileKind::trace, options);
    write_trace(found, options.trace);
  }
  (options.json ? print_json : print_table)(found);
}

} // namespace ingot::cli

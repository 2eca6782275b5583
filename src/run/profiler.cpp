#include "run/profiler.hpp"

#include <algorithm>
#include <map>

namespace ingot::run {
namespace {

/// Few enough that they and their events fit in a stream's queue.
constexpr std::size_t kMaxHeld = 64;

double bytes_of(const Operand& operand, Bindings& bindings) {
  const Values& values = bindings.values();
  const auto valid = [&](ExprId id) { return values.valid(id); };
  const double offset = valid(operand.offset) ? values.real(operand.offset) : 0;
  const double rest = static_cast<double>(bindings.slot(operand.buffer).bytes) - offset;
  const std::optional<Region>& region = operand.region;
  if (!region || !std::ranges::all_of(region->sizes, valid) || !std::ranges::all_of(region->strides, valid)) {
    return std::max(rest, 0.0);
  }
  auto bytes = static_cast<double>(region->item);
  for (std::size_t axis = 0; axis < region->sizes.size(); ++axis) {
    const double size = values.real(region->sizes[axis]);
    bytes *= values.integer(region->strides[axis]) == 0 ? std::min(size, 1.0) : size;
  }
  return std::max(std::min(bytes, rest), 0.0);
}

double bytes_of(const Step& step, Bindings& bindings) {
  if (const auto* fill = std::get_if<FillStep>(&step.action)) {
    return bindings.values().real(fill->bytes);
  }
  if (const auto* copy = std::get_if<CopyStep>(&step.action)) {
    return 2 * bindings.values().real(copy->bytes);
  }
  if (const auto* read = std::get_if<ReadStep>(&step.action)) {
    return read->turn ? 0 : static_cast<double>(size_of(read->dtype) * std::ssize(read->symbols));
  }
  // Operands may overlap, so a buffer counts at most once in each direction.
  std::map<std::uint32_t, std::array<double, 2>> touched;
  for (const Operand& operand : step.operands) {
    const double bytes = bytes_of(operand, bindings);
    touched[operand.buffer][0] += reads(operand.access) ? bytes : 0;
    touched[operand.buffer][1] += writes(operand.access) ? bytes : 0;
  }
  double total = 0;
  for (const auto& [buffer, bytes] : touched) {
    const auto whole = static_cast<double>(bindings.slot(buffer).bytes);
    total += std::min(bytes[0], whole) + std::min(bytes[1], whole);
  }
  return total;
}

} // namespace

Profiler::Profiler(device::Device& device) : device_(device), timer_(device.make_timer()) {}

Profiler::~Profiler() { flush(); }

void Profiler::begin(const Step& step, const device::Launch* launch, Bindings& bindings, device::Stream stream) {
  Sample& sample = samples_.emplace_back(Sample{.step = &step, .bytes = bytes_of(step, bindings)});
  const auto* action = std::get_if<LaunchStep>(&step.action);
  if (action != nullptr && action->flops && bindings.values().valid(*action->flops)) {
    sample.flops = bindings.values().real(*action->flops);
  }
  if (launch != nullptr) {
    sample.kind = launch->kind;
    sample.kernel = launch->function != nullptr ? &launch->function->kernel() : nullptr;
    if (held_++ % kMaxHeld == 0) {
      timer_->hold(stream);
    }
  }
  timer_->start(stream);
}

void Profiler::flush() {
  timer_->release();
  held_ = 0;
}

std::vector<Sample> Profiler::take() {
  const device::Scope scope(device_);
  flush();
  const std::vector<double> times = timer_->take();
  // A step that failed was begun, but has no time.
  samples_.resize(times.size());
  for (std::size_t i = 0; i < times.size(); ++i) {
    samples_[i].microseconds = times[i];
  }
  return std::exchange(samples_, {});
}

double Profiler::empty_step(device::Stream stream) {
  const device::Scope scope(device_);
  timer_->hold(stream);
  for (std::size_t i = 0; i < kMaxHeld; ++i) {
    timer_->start(stream);
    timer_->stop(stream);
  }
  std::vector<double> times = timer_->take();
  std::ranges::sort(times);
  return times[times.size() / 2];
}

} // namespace ingot::run

// How a frame runs its steps.

#include <cstring>

#include "base/error.hpp"
#include "base/interrupt.hpp"
#include "device/nvtx.hpp"
#include "device/small_float.hpp"
#include "plan/print.hpp"
#include "run/frame.hpp"
#include "run/match.hpp"
#include "run/profiler.hpp"

namespace ingot::run {
namespace {

/// One element as a symbol's value: an integer, or the bits of a double.
std::int64_t decode_element(DType dtype, const std::byte* element) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, static_cast<std::size_t>(size_of(dtype)));
  const auto low = static_cast<std::uint32_t>(bits);
  const auto real = [](double value) { return std::bit_cast<std::int64_t>(value); };
  switch (dtype) {
  case DType::boolean:
    return bits != 0 ? 1 : 0;
  case DType::int8:
  case DType::int16:
  case DType::int32: {
    const std::int64_t unused = 64 - (8 * size_of(dtype));
    return static_cast<std::int64_t>(bits << unused) >> unused;
  }
  case DType::float16:
    return real(decode(device::kFloat16, low));
  case DType::bfloat16:
    return real(decode(device::kBFloat16, low));
  case DType::float8_e4m3fn:
    return real(decode(device::kFloat8E4M3, low));
  case DType::float8_e5m2:
    return real(decode(device::kFloat8E5M2, low));
  case DType::float32:
    return real(std::bit_cast<float>(low));
  default:
    return static_cast<std::int64_t>(bits);
  }
}

} // namespace

template <class Body> void Frame::watch(const Step& step, const device::Launch* launch, const Call& call, Body body) {
  const device::nvtx::Range range([&] { return step.name + (step.source.empty() ? "" : " (" + step.source + ")"); });
  Profiler* profiler = environment_.profiler;
  if (profiler != nullptr) [[unlikely]] {
    profiler->begin(step, launch, bindings_, call.queue.stream);
  }
  body();
  if (profiler != nullptr) [[unlikely]] {
    profiler->end(call.queue.stream);
  }
}

void Frame::run_phases(std::span<const schedule::Phase> phases, const Call& call, std::int64_t turn,
                       bool first_is_bound) {
  const Values& values = bindings_.values();
  for (std::size_t index = 0; index < phases.size(); ++index) {
    const schedule::Phase& phase = phases[index];
    if (!first_is_bound || index != 0) {
      bind_phase(phase, call);
    }
    run_work(phase, call);
    if (phase.control == nullptr) {
      continue;
    }
    if (const auto* branch = std::get_if<BranchStep>(&phase.control->action)) {
      run_phases(values.holds(branch->condition) ? phase.first : phase.second, call, turn);
    } else if (const auto* loop = std::get_if<LoopStep>(&phase.control->action)) {
      run_loop(phase, *loop, call);
    } else if (device::Graph* flow = flow_of(*phase.control, call)) {
      flow->launch(call.queue.stream);
      ++index; // That of the branch.
    } else {
      watch(*phase.control, nullptr, call, [&] { run_read(*phase.control, phase.stage, call, turn); });
      check_interrupt();
    }
  }
}

void Frame::run_work(const schedule::Phase& phase, const Call& call) {
  for (const schedule::Phase::Work& work : phase.work) {
    if (work.role != schedule::Phase::Work::Role::whole) {
      run_collective(work, call);
    } else if (work.host != nullptr) {
      collectives_.settle();
      watch(*work.host, nullptr, call,
            [&] { call.host_functions.call(*work.host, bindings_, device_.info().id, call.queue.stream); });
    } else {
      run_segment(work.segment, phase, call);
    }
  }
}

device::Graph* Frame::flow_of(const Step& step, const Call& call) {
  const auto found = program_.flows.find(&step);
  if (found == program_.flows.end() || !graphs_ || !device_.patches_graphs() || call.queue.capture != 0 ||
      environment_.profiler != nullptr) {
    return nullptr;
  }
  collectives_.settle();
  return flows_[&step].prepare(found->second, bindings_, environment_, call.first);
}

void Frame::run_loop(const schedule::Phase& phase, const LoopStep& loop, const Call& call) {
  const std::span test(phase.first);
  if (device::Graph* flow = flow_of(*phase.control, call)) {
    const schedule::Phase& reading = test.last(2)[0];
    run_phases(test.first(test.size() - 2), call, 0);
    run_work(reading, call);
    for (bool more = true; more; more = bindings_.values().holds(loop.condition)) {
      flow->launch(call.queue.stream);
      run_read(*reading.control, reading.stage, call, 0);
      check_interrupt();
    }
    return;
  }
  for (std::int64_t turn = 0;; ++turn) {
    run_phases(test, call, turn);
    if (!bindings_.values().holds(loop.condition)) {
      return;
    }
    check_interrupt();
    run_phases(phase.second, call, turn);
  }
}

void Frame::bind_phase(const schedule::Phase& phase, const Call& call) {
  for (const Step* step : phase.asserts) {
    const auto& check = std::get<AssertStep>(step->action);
    if (!bindings_.values().holds(check.condition)) {
      fail(Fault::input, describe(*step), ": expected ", check.text, ", but it does not hold",
           print_symbols(program_.variant, bindings_.values(), check.condition));
    }
  }
  for (const schedule::Phase::Work& work : phase.work) {
    if (work.role == schedule::Phase::Work::Role::start) {
      collectives_.bind(work.segment);
    } else if (work.role == schedule::Phase::Work::Role::finish) {
      continue;
    } else if (work.host != nullptr) {
      call.host_functions.check(*work.host);
    } else if (program_.schedule.segments[work.segment].head != 0) {
      bindings_.bind_head(work.segment);
      return;
    } else {
      bindings_.bind(work.segment);
    }
  }
}

void Frame::run_segment(std::size_t segment, const schedule::Phase& phase, const Call& call) {
  const device::nvtx::Range range([&] { return concat("segment ", segment); });
  const BoundSegment& bound = bindings_.segment(segment);
  const std::uint32_t head = program_.schedule.segments[segment].head;
  const bool graphs = graphs_ && call.queue.capture == 0 && environment_.profiler == nullptr &&
                      bound.launches.size() > SegmentGraph::kDirectSteps;
  const auto request = [&](Part part) -> GraphCache::Request {
    return {environment_, bound, layout_->dags[segment], call.queue.stream, part, call.options.sole_thread != 0,
            call.first};
  };
  const auto run_part = [&](GraphCache& cache, Part part) {
    if (!graphs || !cache.launch_class(request(part))) {
      launch_directly(segment, part, call);
    }
  };
  const auto bind_the_rest = [&] {
    for (const schedule::Phase::Work& work : std::span(phase.work).first(head != 0 ? phase.work.size() : 0)) {
      bindings_.bind(work.segment);
    }
  };
  caches_[segment].collect();
  if (const std::uint64_t size = bindings_.size_key(segment); graphs && caches_[segment].settles(device_, size)) {
    bind_the_rest();
    if (caches_[segment].launch_own(request(bound.whole()), size)) {
      return;
    }
  }
  if (head != 0) {
    heads_.collect();
    run_part(heads_, {0, head});
    bind_the_rest();
  }
  run_part(caches_[segment], {head, bound.whole().end});
}

void Frame::launch_directly(std::size_t segment, Part part, const Call& call) {
  const BoundSegment& bound = bindings_.segment(segment);
  const std::vector<const Step*>& steps = program_.schedule.segments[segment].steps;
  std::int64_t launched = 0;
  for (std::size_t node = part.begin; node < part.end; ++node) {
    const device::Launch& launch = bound.launches[node];
    if (launch.kind == device::Launch::Kind::nothing) {
      continue;
    }
    try {
      watch(*steps[node], &launch, call, [&] { device_.launch(launch, call.queue.stream); });
    } catch (const Error& error) {
      // The CPU device fails a kernel only for an assertion, or for an access that its values have led astray.
      const bool checked = call.options.wait != 0 && device_.is_host() && error.fault() == Fault::device;
      fail(checked ? Fault::check : error.fault(), describe(*steps[node]), ": ", error.what());
    }
    ++launched;
  }
  if (environment_.profiler != nullptr) {
    environment_.profiler->flush();
  }
  environment_.counters.direct_launches += launched;
}

void Frame::run_collective(const schedule::Phase::Work& work, const Call& call) {
  if (work.role == schedule::Phase::Work::Role::finish) {
    collectives_.finish(work.segment);
    return;
  }
  watch(*work.host, nullptr, call, [&] {
    collectives_.start(work.segment);
    if (environment_.profiler != nullptr) {
      collectives_.finish(work.segment);
    }
  });
}

const std::byte* Frame::fetch(const Step& step, std::int64_t bytes, const Call& call) {
  const Operand& operand = step.operands[0];
  const Buffer& buffer = program_.variant.buffers[operand.buffer];
  const device::Extent host = buffer.kind == Buffer::Kind::input ? inputs_.on_host(buffer.index) : device::Extent{};
  if (host.data != nullptr) {
    return bindings_.address(operand, bytes, host);
  }
  if (call.queue.capture != 0) {
    fail(Fault::argument, describe(step), " waits for a value from the device, which a stream that is being captured ",
         "can't do");
  }
  scalars_.resize(static_cast<std::size_t>(bytes));
  device_.copy({scalars_.data(), bindings_.address(operand, bytes), bytes}, call.queue.stream);
  await(call);
  return scalars_.data();
}

void Frame::run_read(const Step& step, std::uint32_t stage, const Call& call, std::int64_t turn) {
  collectives_.settle();
  const auto& read = std::get<ReadStep>(step.action);
  const std::int64_t item = size_of(read.dtype);
  const std::byte* element =
      read.turn ? std::as_bytes(std::span(&turn, 1)).data() : fetch(step, item * std::ssize(read.symbols), call);
  for (const std::uint32_t index : read.symbols) {
    const Symbol& symbol = program_.variant.symbols[index];
    const std::int64_t bits = decode_element(read.dtype, element);
    element += item;
    if (read.dtype == DType::uint64 && bits < 0) {
      fail(Fault::input, describe(step), ": expected ", symbol.name, " to fit int64, got ",
           static_cast<std::uint64_t>(bits));
    }
    if (!in_range(symbol, bits)) {
      fail(Fault::input, describe(step), ": expected ", print_range(symbol), ", got ", symbol.name, " = ",
           symbol.is_float ? concat(std::bit_cast<double>(bits)) : concat(bits));
    }
    bindings_.values().set_symbol(index, bits);
  }
  bindings_.update();
  if (size_temps(stage)) {
    place(stage, true, call);
  }
  allocate_outputs(stage, call);
}

} // namespace ingot::run

// A frame's memory: weights, temporaries and outputs. steps.cpp runs the steps.

#include "run/frame.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "library/cublaslt.hpp"

namespace ingot::run {
namespace {

/// The finaliser of SplitMix64: consecutive numbers give unrelated ones.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

} // namespace

Frame::Frame(const Program& program, Environment& environment, const device::Arena& arena, Reserve reserve)
    : program_(program), environment_(environment), device_(environment.device), arena_(arena),
      reserve_(std::move(reserve)), graphs_(environment.options.graphs && !device_.is_host()),
      checks_(std::ranges::any_of(program.functions, [](const auto& it) { return !it->kernel().checks.empty(); })),
      bindings_(program, device_), inputs_(program, device_, bindings_), placement_(program, environment),
      caches_(program.segments.size()), sizes_(program.variant.buffers.size()) {
  sizes_.resize(program.schedule.slots.size(), library::kWorkspaceBytes);
}

void Frame::run(std::span<const ingot_value> inputs, const Call& call) {
  if (call.options.wait == 0) {
    bindings_.set_report(0);
    enqueue(inputs, call);
    return;
  }
  if (call.queue.capture != 0) {
    fail(Fault::argument, "a call on a stream that is being captured can't wait");
  }
  bindings_.set_report(checks_ ? report_.open(device_) : 0);
  try {
    enqueue(inputs, call);
  } catch (...) {
    // A failed check may be the cause, and queued kernels must not write into the next call's report.
    await(call);
    throw;
  }
  await(call);
}

void Frame::await(const Call& call) {
  try {
    device_.synchronize(call.queue.stream);
    if (checks_ && call.options.wait != 0) {
      report_.raise(program_.functions);
    }
  } catch (...) {
    call.results.clear();
    throw;
  }
}

void Frame::enqueue(std::span<const ingot_value> inputs, const Call& call) {
  if (environment_.communicators != nullptr) {
    environment_.communicators->check_rank();
  }
  if (call.queue.capture != 0 && !program_.seeds.empty()) {
    fail(Fault::argument, "it draws random numbers, and every replay of the graph being captured would repeat them: ",
         "call it outside the capture");
  }
  set_seeds(call.seed);
  inputs_.take(inputs);
  set_weights(call);

  // Staging pays only when the sizes are a graph's own: otherwise the nodes that read the inputs are patched anyway.
  const bool graphs = graphs_ && call.queue.capture == 0;
  const bool may_stage =
      graphs && !caches_.empty() && (program_.schedule.phases.size() > 1 || caches_[0].knows(bindings_.size_key(0)));
  const bool inputs_resized = inputs_.size_slots(sizes_, graphs, may_stage);
  place(0, size_temps(0) || inputs_resized, call);

  call.results.begin(program_.variant);
  allocate_outputs(0, call);
  bind_phase(program_.schedule.phases.front(), call);

  // Declared first, since after a failure the stream moves on only once the turn has abandoned its collectives.
  const auto await_uploads = [](Inputs* uploaded) { uploaded->await_uploads(); };
  const std::unique_ptr<Inputs, decltype(await_uploads)> uploads(&inputs_);
  const Collectives::Turn turn(collectives_, call.queue);
  inputs_.copy_in(call.queue);
  run_phases(program_.schedule.phases, call, 0, true);
  if (program_.writes_inputs) {
    inputs_.copy_back(call.queue.stream);
  }
  collectives_.settle();
  call.results.finish(program_.variant, call.variant, bindings_.values());
}

std::size_t Frame::anticipate(std::size_t segment, const BoundSegment& bound, device::Stream stream) {
  const schedule::Segment& steps = program_.schedule.segments[segment];
  const auto build = [&](GraphCache& cache, Part part) -> std::size_t {
    return cache.anticipate({environment_, bound, steps.dag, stream, part, false, true}) ? part.end - part.begin : 0;
  };
  return build(heads_, {0, steps.head}) + build(caches_[segment], {steps.head, bound.whole().end});
}

bool Frame::drop_graphs() {
  bool any = !std::exchange(flows_, {}).empty();
  any |= !std::exchange(heads_, {}).empty();
  for (GraphCache& cache : caches_) {
    any |= !std::exchange(cache, {}).empty();
  }
  return any;
}

void Frame::set_seeds(std::uint64_t seed) {
  std::uint64_t sequence = mix(seed);
  for (const std::uint32_t symbol : program_.seeds) {
    sequence += 0x9e3779b97f4a7c15U;
    bindings_.values().set_symbol(symbol, static_cast<std::int64_t>(mix(sequence) >> 1U));
  }
  bindings_.update();
}

void Frame::set_weights(const Call& call) {
  const std::vector<Buffer>& buffers = program_.variant.buffers;
  if (std::exchange(weights_version_, call.weights.version) != call.weights.version) {
    for (const std::uint32_t buffer : program_.weight_buffers) {
      bindings_.set_slot(buffer, call.weights.extents[buffers[buffer].index]);
    }
  }
  for (const std::uint32_t buffer : program_.state_buffers) {
    bindings_.set_slot(buffer, call.state.extents[buffers[buffer].index]);
  }
}

bool Frame::size_temps(std::uint32_t stage) {
  const Values& values = bindings_.values();
  bool changed = false;
  for (const std::uint32_t buffer : program_.sized[stage].temps) {
    // A size may well be senseless for a branch that is not taken.
    const ExprId id = program_.variant.buffers[buffer].bytes;
    const std::int64_t bytes = values.valid(id) ? std::max<std::int64_t>(values.integer(id), 0) : 0;
    changed |= std::exchange(sizes_[buffer], bytes) != bytes;
  }
  return changed;
}

void Frame::place(std::uint32_t stage, bool resized, const Call& call) {
  if (resized || !placed_ || base_ != arena_.extent().data) {
    placed_ = false;
    if (stage == 0) {
      choose_at_start();
    } else if (!layout_->holds(sizes_)) {
      choose_after_read(stage, call.queue.stream);
    }
    base_ = arena_.extent().data;
    const std::vector<Buffer>& buffers = program_.variant.buffers;
    for (std::size_t slot = 0; slot < sizes_.size(); ++slot) {
      if (slot >= buffers.size() || buffers[slot].kind == Buffer::Kind::temp) {
        bindings_.set_slot(slot, {base_ + layout_->offsets[slot], sizes_[slot]});
      }
    }
    placed_ = true;
  }
  inputs_.place(base_, layout_->offsets);
}

void Frame::choose_at_start() {
  // Sizes that follow from reads are not known yet, and those of the last call may be the ones that made it fail.
  for (const Program::Sized& sized :
       std::span(program_.sized).subspan(program_.late_temps ? 1 : program_.sized.size())) {
    for (const std::uint32_t buffer : sized.temps) {
      sizes_[buffer] = layout_ ? std::min(sizes_[buffer], layout_->capacities[buffer]) : 0;
    }
  }
  layout_ = placement_.choose(sizes_, [this](std::int64_t bytes) { reserve_(bytes, Progress::fresh); });
}

// What is alive waits outside the arena while it is laid out anew. Layouts grow geometrically, so this is rare.
void Frame::choose_after_read(std::uint32_t stage, device::Stream stream) {
  std::vector<std::pair<std::size_t, std::int64_t>> alive;
  std::int64_t total = 0;
  for (std::size_t slot = 0; slot < program_.variant.buffers.size(); ++slot) {
    const schedule::Lifetime& life = program_.schedule.slots[slot];
    if (life.used && life.first_stage <= stage && stage < life.last_stage) {
      total += alive.emplace_back(slot, std::min(sizes_[slot], layout_->capacities[slot])).second;
    }
  }
  const device::Memory shelter(device_, total);
  const auto move_all = [&](bool back) {
    std::byte* outside = shelter.data();
    for (const auto& [slot, bytes] : alive) {
      std::byte* inside = arena_.extent().data + layout_->offsets[slot];
      device_.copy({back ? inside : outside, back ? outside : inside, bytes}, stream);
      outside += bytes;
    }
    device_.synchronize(stream);
  };
  move_all(false);
  const Progress progress = collectives_.empty() ? Progress::begun : Progress::blocking;
  layout_ = placement_.choose(sizes_, [&](std::int64_t bytes) { reserve_(bytes, progress); });
  move_all(true);
}

void Frame::allocate_outputs(std::uint32_t stage, const Call& call) {
  for (const std::uint32_t output : program_.sized[stage].outputs) {
    const device::Extent extent =
        call.results.allocate(output, program_.variant.outputs[output], bindings_.values(), device_, call.options);
    if (const int input = output < call.options.buffer_count ? inputs_.overlapping(extent) : -1; input >= 0) {
      fail(Fault::input, "output ", output, ": expected a buffer of its own, got one that overlaps input '",
           program_.input_names[static_cast<std::size_t>(input)], "'");
    }
    if (const std::uint32_t buffer = program_.output_buffers[output]; buffer != Program::kNoBuffer) {
      bindings_.set_slot(buffer, extent);
    }
  }
}

} // namespace ingot::run

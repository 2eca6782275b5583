#include "run/model.hpp"

#include <algorithm>
#include <future>
#include <random>

#include "base/error.hpp"
#include "device/nvtx.hpp"
#include "run/anticipate.hpp"
#include "run/match.hpp"
#include "run/tensor.hpp"

namespace ingot::run {

Model::Model(const std::string& path, const Options& options)
    : loaded_(open_package(path, options.weights, options.device)), environment_{*loaded_.device, options, {}},
      host_functions_(loaded_.plan), pool_(environment_) {
  const device::Scope scope(environment_.device);
  auto kernels = std::async(std::launch::async, [&] {
    functions_ = load_kernels(loaded_);
    const bool gpu = !environment_.device.is_host();
    for (const Entry& entry : plan().entries) {
      EntryPrograms& programs = entries_.emplace_back();
      for (const Variant& variant : entry.variants) {
        programs.variants.emplace_back(entry.name, entry.inputs, variant, manifest(), functions_, gpu);
        programs.stateful |= !programs.variants.back().state_buffers.empty() || variant.phase;
      }
    }
    if (plan().prepare) {
      prepare_.emplace("prepare", std::span<const std::string>(), *plan().prepare, manifest(), functions_, gpu);
    }
  });
  weights_.emplace(environment_, manifest(), plan(), *loaded_.package);
  kernels.get();
  const std::string folder = concat(kReservedPrefix, "data/");
  for (const FileTensor& tensor : loaded_.package->file().tensors()) {
    if (tensor.name.starts_with(folder)) {
      data_[tensor.name.substr(folder.size())] = tensor.read();
    }
  }
  loaded_.package.reset();
  const device::Stream stream = environment_.device.background().stream;
  derive(weights_->table(), stream);
  first_phase_ = phase_in(weights_->table(), stream);
  state_ = new_state();
  std::random_device entropy;
  seed((std::uint64_t{entropy()} << 32U) | entropy());
}

void Model::destroy(Model* model) noexcept {
  // A route's release is the caller's code, which expects to run now.
  model->communicators_.disconnect();
  model->pool_.graphs().after_last([model] { delete model; });
}

const std::vector<std::byte>* Model::data(std::string_view name) const {
  const auto found = data_.find(name);
  return found != data_.end() ? &found->second : nullptr;
}

void Model::seed(std::uint64_t seed) {
  // Spread out, so that the sequences of nearby seeds do not run into one another.
  next_seed_ = seed * 0xd1342543de82ef95U;
}

void Model::register_function(const std::string& name, ingot_host_function function, void* user) {
  const ForkGuard::Use use(fork_guard_);
  host_functions_.set(name, function, user);
}

void Model::connect(std::string_view name, std::shared_ptr<comm::Communicator> communicator, std::uint64_t world_rank,
                    std::uint64_t world_size) {
  const ForkGuard::Use use(fork_guard_);
  communicators_.connect(name, std::move(communicator), world_rank, world_size);
}

State& Model::checked(State* state) {
  if (state != nullptr && !state->belongs_to(environment_)) {
    fail(Fault::argument, "expected a state of this model, got one of another");
  }
  return state != nullptr ? *state : *state_;
}

bool Model::fits(std::size_t entry, std::span<const ingot_value> inputs) const {
  return inputs.size() == plan().entries.at(entry).inputs.size() &&
         std::ranges::any_of(entries_[entry].variants, [&](const Program& variant) {
           Bindings bindings(variant, environment_.device);
           return match(variant, environment_.device.info().id, inputs, bindings, nullptr);
         });
}

std::size_t Model::select(std::size_t entry, const PhaseValues* phase, std::span<const ingot_value> inputs,
                          const ContextPool::Lease& context) {
  const std::vector<Program>& variants = entries_[entry].variants;
  const device::Id id = environment_.device.info().id;
  const auto in_phase = [&](const Program& it) {
    return !it.variant.phase || (phase != nullptr && it.variant.phase->value == phase->front());
  };
  // Of those that fit, one that takes the inputs' strides as they are is better than an earlier one.
  std::optional<std::size_t> first;
  for (std::size_t i = 0; i < variants.size(); ++i) {
    if (!in_phase(variants[i])) {
      continue;
    }
    if (Bindings& bindings = context->frame(variants[i]).bindings();
        match(variants[i], id, inputs, bindings, nullptr, phase)) {
      if ((!first && i + 1 == variants.size()) || !needs_copy(variants[i], inputs, bindings.values())) {
        return i;
      }
      first = first.value_or(i);
    }
  }
  if (first) {
    return *first;
  }
  std::vector<Mismatch> mismatches;
  for (const Program& variant : variants) {
    if (in_phase(variant)) {
      match(variant, id, inputs, context->frame(variant).bindings(), &mismatches.emplace_back(), phase);
    }
  }
  if (mismatches.empty()) {
    fail(Fault::input, "the model cannot run this entry after the calls that came before; export's report says why");
  }
  fail(Fault::input, std::ranges::max_element(mismatches, {}, &Mismatch::progress)->reason,
       mismatches.size() > 1 ? concat(" (the closest of the entry's ", mismatches.size(), " variants)") : "");
}

void Model::call(std::size_t entry, std::span<const ingot_value> inputs, const ingot_call_options& options,
                 State* state, Results& results) {
  if (entry >= entries_.size()) {
    fail(Fault::argument, "call: expected an entry below ", entries_.size(), ", got ", entry);
  }
  const Entry& declared = plan().entries[entry];
  try {
    if (inputs.size() != declared.inputs.size()) {
      fail(Fault::input, "expected ", declared.inputs.size(), " inputs, got ", inputs.size());
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].kind == INGOT_TENSOR && results.owns(data_of(inputs[i].as.tensor))) {
        fail(Fault::argument, "input '", declared.inputs[i],
             "' is held by the results that this call overwrites: ", "alternate between two results handles");
      }
    }
    const ForkGuard::Use use(fork_guard_);
    const device::nvtx::Range range([&] { return declared.name; });
    State& own = checked(state);
    const device::Scope scope(environment_.device);
    const device::Queue queue = environment_.device.inspect(options.stream);
    std::optional<State::Turn> turn;
    if (entries_[entry].stateful) {
      turn.emplace(own, queue);
    }
    std::uint64_t seed = options.seed != nullptr ? *options.seed : 0;
    bool seeded = options.seed != nullptr;
    pool_.run(queue, [&](const ContextPool::Lease& context) {
      const std::size_t variant = select(entry, turn ? &turn->phase() : nullptr, inputs, context);
      const Program& program = entries_[entry].variants[variant];
      const std::optional<StatePhase>& phase = program.variant.phase;
      PhaseValues next; // NOLINT(cppcoreguidelines-pro-type-member-init): most calls have no phase
      if (phase) {
        next = phase_after(*phase, context->frame(program).bindings().values());
      }
      // A graph would keep the counts that it was captured with.
      if (phase && queue.capture != 0 && (phase->next != phase->value || !phase->counts.empty())) {
        fail(Fault::argument, "this call differs from the one after it, as a first call that allocates a cache does, ",
             "so a graph cannot repeat it; call the model before capturing it, and keep its counts in tensors");
      }
      if (!program.seeds.empty() && !std::exchange(seeded, true)) {
        seed = next_seed_++;
      }
      const bool first = !entries_[entry].warm && queue.capture == 0 && environment_.profiler == nullptr;
      const Call call{options, queue, weights_->table(), own.table(), host_functions_, variant, seed, results, first};
      context->frame(program).run(inputs, call);
      const device::Device& device = environment_.device;
      if (first && !entries_[entry].warm.exchange(true) && environment_.options.graphs &&
          environment_.options.max_graphs > 1 && !device.is_host() && device.patches_graphs()) {
        anticipate(environment_, context, entries_[entry].variants, inputs, call);
      }
      if (phase) {
        turn->phase() = next;
      }
    });
    ++environment_.counters.calls;
  } catch (const Error& error) {
    fail(error.fault(), declared.name, ": ", error.what());
  }
}

void Model::derive(const WeightTable& table, device::Stream stream) {
  if (!prepare_) {
    return;
  }
  // An environment of its own keeps this out of the model's counts and bounds.
  Environment once{environment_.device, {.graphs = false}, {}};
  ContextPool pool(once);
  const device::Queue queue = once.device.inspect(stream);
  const ContextPool::Lease context(pool, queue);
  Frame& frame = context->frame(*prepare_);
  Results results;
  if (Mismatch mismatch; !match(*prepare_, once.device.info().id, {}, frame.bindings(), &mismatch)) {
    fail(Fault::package, "prepare: ", mismatch.reason);
  }
  frame.run({}, {{}, queue, table, table, host_functions_, 0, 0, results});
  once.device.synchronize(stream);
}

PhaseValues Model::phase_in(const WeightTable& table, device::Stream stream) const {
  const std::optional<std::size_t> index = weights_->find(kPhaseName);
  PhaseValues values{};
  if (index && table.extents[*index].data != nullptr) {
    environment_.device.copy(
        {reinterpret_cast<std::byte*>(values.data()), table.extents[*index].data, manifest().weights[*index].bytes},
        stream);
    environment_.device.synchronize(stream);
  }
  const std::int64_t phase = values.front();
  const auto leads_there = [&](const Variant& variant) { return variant.phase && variant.phase->next == phase; };
  if (phase != 0 && std::ranges::none_of(plan().entries, [&](const Entry& entry) {
        return std::ranges::any_of(entry.variants, leads_there);
      })) {
    fail(Fault::input, "'", kPhaseName, "': expected a value from a state of this model, got ", phase);
  }
  return values;
}

std::unique_ptr<State> Model::new_state() {
  const ForkGuard::Use use(fork_guard_);
  const device::Scope scope(environment_.device);
  auto state = std::make_unique<State>(environment_, manifest());
  reset(state.get());
  return state;
}

void Model::reset(State* state) {
  const ForkGuard::Use use(fork_guard_);
  State& own = checked(state);
  const device::Scope scope(environment_.device);
  const auto lock = lock_interruptibly(weights_mutex_);
  const device::Queue queue = environment_.device.background();
  const State::Turn turn(own, queue);
  turn.phase() = first_phase_;
  for (std::size_t i = 0; i < manifest().weights.size(); ++i) {
    own.reset(i, weights_->table(), queue.stream);
  }
  environment_.device.synchronize(queue.stream);
}

void Model::read(State* state, std::string_view name, const ingot_tensor& to) {
  const ForkGuard::Use use(fork_guard_);
  State& own = checked(state);
  const device::Scope scope(environment_.device);
  const auto lock = lock_interruptibly(weights_mutex_);
  const std::optional<std::size_t> index = weights_->find(name);
  if (!index) {
    fail(Fault::argument, "the model has no weight named '", name, "'");
  }
  const device::View view = weights_->checked_view(*index, name, to);
  const device::Queue queue = environment_.device.background();
  if (!view.on_host) { // The default stream may still be using that memory.
    const std::unique_ptr<device::Fence> earlier = environment_.device.make_fence();
    earlier->mark({});
    earlier->order(queue);
  }
  const State::Turn turn(own, queue);
  if (name == kPhaseName) {
    device::View kept = weights_->view(*index, reinterpret_cast<std::byte*>(turn.phase().data()));
    kept.on_host = true;
    transfer(environment_.device, view, kept, queue.stream);
    return;
  }
  const WeightTable& table = manifest().weights[*index].state ? own.table() : weights_->table();
  transfer(environment_.device, view, weights_->view(*index, table.extents[*index].data), queue.stream);
}

void Model::update_weights(std::span<const char* const> names, std::span<const ingot_tensor> tensors,
                           device::Stream stream, State* state) {
  update(stream, checked(state), [&] { return weights_->stage(names, tensors, stream); });
}

void Model::update_weights(const Shards& files, State* state) {
  const ForkGuard::Use use(fork_guard_);
  const device::Scope scope(environment_.device);
  const device::Stream stream = environment_.device.background().stream;
  update(stream, checked(state), [&] { return weights_->stage(files, stream); });
}

void Model::update(device::Stream stream, State& state, const std::function<Weights::Staged()>& stage) {
  const ForkGuard::Use use(fork_guard_);
  device::Device& device = environment_.device;
  const device::Scope scope(device);
  const device::Queue queue = device.inspect(stream);
  if (queue.capture != 0) {
    fail(Fault::argument, "expected a stream that is not being captured");
  }
  const auto lock = lock_interruptibly(weights_mutex_);

  // All that can fail happens beside the live weights, while calls go on.
  Weights::Staged staged = stage();
  std::vector<std::size_t> given;
  WeightTable table = weights_->table();
  for (std::size_t i = 0; i < table.extents.size(); ++i) {
    if (staged.contains(i)) {
      given.push_back(i);
    } else if (manifest().weights[i].derived) {
      staged[i] = device::Memory(device, table.extents[i].bytes);
    } else {
      continue;
    }
    table.extents[i].data = staged[i].data();
  }
  derive(table, stream);
  const std::optional<std::size_t> phase_index = weights_->find(kPhaseName);
  const bool has_phase = phase_index && staged.contains(*phase_index);
  for (const std::size_t index : given) {
    // In another phase, the next call might allocate this tensor anew.
    if (const Weight& weight = manifest().weights[index]; phase_index && !has_phase && weight.state && !weight.named) {
      fail(Fault::input, "what the model does with '", weight.name, "' depends on the calls that came before; give '",
           kPhaseName, "' from the same state in this update");
    }
  }
  const PhaseValues phase = phase_in(table, stream);

  const State::Turn turn(state, queue);
  const ContextPool::Pause pause(pool_);
  if (has_phase) {
    turn.phase() = first_phase_ = phase;
  }
  ++updates_;
  weights_->commit(staged, stream);
  for (const std::size_t index : given) {
    state.reset(index, weights_->table(), stream);
  }
  device.synchronize(stream);
}

} // namespace ingot::run

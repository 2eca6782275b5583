#include "run/model.hpp"

#include <algorithm>
#include <future>
#include <random>

#include "base/error.hpp"
#include "device/nvtx.hpp"
#include "run/match.hpp"
#include "run/tensor.hpp"

namespace ingot::run {

Model::Model(const std::string& path, const Options& options)
    : loaded_(open_package(path, options.weights, options.device)), environment_{*loaded_.device, options, {}},
      host_functions_(loaded_.plan), pool_(environment_) {
  const device::Scope scope(environment_.device);
  auto kernels = std::async(std::launch::async, [&] {
    functions_ = load_kernels(loaded_);
    const bool libraries = !environment_.device.is_host();
    for (const Entry& entry : plan().entries) {
      EntryPrograms& programs = entries_.emplace_back();
      for (const Variant& variant : entry.variants) {
        programs.variants.emplace_back(entry.name, entry.inputs, variant, manifest(), functions_, libraries);
        programs.stateful |= !programs.variants.back().state_buffers.empty();
      }
    }
    if (plan().prepare) {
      prepare_.emplace("prepare", std::span<const std::string>(), *plan().prepare, manifest(), functions_, libraries);
    }
  });
  weights_.emplace(environment_, loaded_.package, plan(), loaded_.checked);
  kernels.get();
  derive(weights_->table(), nullptr);
  state_ = new_state();
  std::random_device entropy;
  seed((std::uint64_t{entropy()} << 32U) | entropy());
}

void Model::seed(std::uint64_t seed) {
  // Spread out, so that the sequences of nearby seeds do not run into one another.
  next_seed_ = seed * 0xd1342543de82ef95U;
}

State& Model::checked(State* state) {
  if (state != nullptr && !state->belongs_to(environment_)) {
    fail(Fault::argument, "expected a state of this model, got one of another");
  }
  return state != nullptr ? *state : *state_;
}

std::size_t Model::select(std::size_t entry, std::span<const ingot_value> inputs, const ContextPool::Lease& context) {
  const std::vector<Program>& variants = entries_[entry].variants;
  const device::Id id = environment_.device.info().id;
  for (std::size_t i = 0; i < variants.size(); ++i) {
    if (match(variants[i], id, inputs, context->frame(variants[i]).bindings(), nullptr)) {
      return i;
    }
  }
  std::vector<Mismatch> mismatches(variants.size());
  for (std::size_t i = 0; i < variants.size(); ++i) {
    match(variants[i], id, inputs, context->frame(variants[i]).bindings(), &mismatches[i]);
  }
  fail(Fault::input, std::ranges::max_element(mismatches, {}, &Mismatch::progress)->reason,
       variants.size() > 1 ? concat(" (the closest of the entry's ", variants.size(), " variants)") : "");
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
    const device::nvtx::Range range([&] { return declared.name; });
    State& own = checked(state);
    const device::Scope scope(environment_.device);
    const device::Queue queue = environment_.device.inspect(options.stream);
    std::optional<State::Turn> turn;
    if (entries_[entry].stateful) {
      turn.emplace(own, queue);
    }
    std::optional<std::uint64_t> seed = options.seed != nullptr ? std::optional(*options.seed) : std::nullopt;
    pool_.run(queue, [&](const ContextPool::Lease& context) {
      const std::size_t variant = select(entry, inputs, context);
      const Program& program = entries_[entry].variants[variant];
      if (!seed && !program.seeds.empty()) {
        seed = next_seed_++;
      }
      context->frame(program).run(inputs, {options, queue, weights_->table(), own.table(), host_functions_, variant,
                                           seed.value_or(0), results});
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

std::unique_ptr<State> Model::new_state() {
  const device::Scope scope(environment_.device);
  auto state = std::make_unique<State>(environment_, manifest());
  reset(state.get());
  return state;
}

void Model::reset(State* state) {
  State& own = checked(state);
  const device::Scope scope(environment_.device);
  const std::scoped_lock lock(weights_mutex_);
  const State::Turn turn(own, {});
  for (std::size_t i = 0; i < manifest().weights.size(); ++i) {
    own.reset(i, weights_->table(), nullptr);
  }
  environment_.device.synchronize(nullptr);
}

void Model::read(State* state, std::string_view name, const ingot_tensor& to) {
  State& own = checked(state);
  const device::Scope scope(environment_.device);
  const std::scoped_lock lock(weights_mutex_);
  const std::optional<std::size_t> index = weights_->find(name);
  if (!index) {
    fail(Fault::argument, "the model has no weight named '", name, "'");
  }
  const device::View view = weights_->checked_view(*index, name, to);
  const State::Turn turn(own, {});
  const WeightTable& table = manifest().weights[*index].state ? own.table() : weights_->table();
  transfer(environment_.device, view, weights_->view(*index, table.extents[*index].data), nullptr);
}

void Model::update_weights(std::span<const char* const> names, std::span<const ingot_tensor> tensors,
                           device::Stream stream, const Shards* files) {
  device::Device& device = environment_.device;
  const device::Scope scope(device);
  const device::Queue queue = device.inspect(stream);
  if (queue.capture != 0) {
    fail(Fault::argument, "expected a stream that is not being captured");
  }
  const std::scoped_lock lock(weights_mutex_);

  // All that can fail happens beside the live weights, while calls go on.
  Weights::Staged staged = weights_->stage(names, tensors, files, stream);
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

  const State::Turn turn(*state_, queue);
  const ContextPool::Pause pause(pool_);
  weights_->commit(staged, stream);
  for (const std::size_t index : given) {
    state_->reset(index, weights_->table(), stream);
  }
  device.synchronize(stream);
}

void Model::update_weights(const Shards& files) {
  std::vector<const char*> names;
  std::vector<ingot_tensor> tensors;
  for (const StoredTensor* stored : files.tensors()) {
    names.push_back(stored->name.c_str());
    tensors.push_back({const_cast<std::byte*>(stored->bytes.data()), to_api(device::Id{}),
                       static_cast<std::int32_t>(stored->sizes.size()), to_api(stored->dtype), stored->sizes.data(),
                       nullptr, 0});
  }
  update_weights(names, tensors, nullptr, &files);
}

} // namespace ingot::run

#pragma once

#include <ingot/ingot.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "run/context.hpp"
#include "run/fork_guard.hpp"
#include "run/loader.hpp"
#include "run/state.hpp"
#include "run/weights.hpp"

namespace ingot::run {

/// A package loaded on one device. ingot.h states the contracts. Thread-safe.
///
/// Locks are taken in this order: the weights' mutex, a state's turn, the pool, communicators.
class Model {
public:
  Model(const std::string& path, const Options& options);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  ~Model() = default;
  /// Deletes it once the caller's graphs that hold its calls are gone.
  static void destroy(Model* model) noexcept;

  [[nodiscard]] const Manifest& manifest() const { return loaded_.manifest; }
  [[nodiscard]] const Plan& plan() const { return loaded_.plan; }
  [[nodiscard]] const Environment& environment() const { return environment_; }
  [[nodiscard]] const HostFunctions& host_functions() const { return host_functions_; }
  /// A file that the package carries, or null.
  [[nodiscard]] const std::vector<std::byte>* data(std::string_view name) const;
  /// How often its weights have been replaced.
  [[nodiscard]] std::uint64_t updates() const { return updates_; }
  /// See ForkGuard. The model and its states must then not be destroyed.
  [[nodiscard]] bool lost_to_fork() { return fork_guard_.lost(); }

  void register_function(const std::string& name, ingot_host_function function, void* user);
  void connect(std::string_view name, std::shared_ptr<comm::Communicator> communicator, std::uint64_t world_rank,
               std::uint64_t world_size);
  /// While no call is in progress. Null ends profiling.
  void set_profiler(Profiler* profiler) { environment_.profiler = profiler; }

  /// One for each of the entry's variants.
  [[nodiscard]] std::span<const Program> programs(std::size_t entry) const { return entries_.at(entry).variants; }
  /// Whether the entry uses a state.
  [[nodiscard]] bool stateful(std::size_t entry) const { return entries_.at(entry).stateful; }
  /// Whether some variant of the entry takes these inputs, in some phase. Runs nothing.
  [[nodiscard]] bool fits(std::size_t entry, std::span<const ingot_value> inputs) const;

  /// In these three, a null state is the default one.
  void call(std::size_t entry, std::span<const ingot_value> inputs, const ingot_call_options& options, State* state,
            Results& results);
  void reset(State* state);
  void read(State* state, std::string_view name, const ingot_tensor& to);

  /// It must not outlive the model.
  std::unique_ptr<State> new_state();
  void seed(std::uint64_t seed);
  void update_weights(std::span<const char* const> names, std::span<const ingot_tensor> tensors, device::Stream stream,
                      State* state);
  void update_weights(const Shards& files, State* state);

private:
  struct EntryPrograms {
    std::vector<Program> variants;
    bool stateful = false;
    std::atomic<bool> warm = false; ///< a call that may use graphs has succeeded
  };

  State& checked(State* state);
  std::size_t select(std::size_t entry, const PhaseValues* phase, std::span<const ingot_value> inputs,
                     const ContextPool::Lease& context);
  /// `stage` gives the new values.
  void update(device::Stream stream, State& state, const std::function<Weights::Staged()>& stage);
  /// Computes the derived weights of `table` from its others, and waits for that.
  void derive(const WeightTable& table, device::Stream stream);
  /// The checked value of the weight kPhaseName, or zeros if there is none.
  [[nodiscard]] PhaseValues phase_in(const WeightTable& table, device::Stream stream) const;

  Loaded loaded_;
  std::map<std::string, std::vector<std::byte>, std::less<>> data_;
  Environment environment_;
  ForkGuard fork_guard_{environment_.device.is_host() && loaded_.plan.world.communicators.empty()};
  Functions functions_;
  HostFunctions host_functions_;
  Communicators communicators_{loaded_.plan.world, environment_};
  std::deque<EntryPrograms> entries_;
  std::optional<Program> prepare_;
  std::timed_mutex weights_mutex_;
  std::optional<Weights> weights_;
  PhaseValues first_phase_{}; ///< under weights_mutex_
  std::unique_ptr<State> state_;
  std::atomic<std::uint64_t> next_seed_;
  std::atomic<std::uint64_t> updates_ = 0;
  ContextPool pool_; ///< last, so that its work is waited for before anything is freed
};

} // namespace ingot::run

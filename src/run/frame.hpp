#pragma once

#include <ingot/ingot.h>

#include <memory>
#include <span>
#include <vector>

#include "run/check_report.hpp"
#include "run/collectives.hpp"
#include "run/flow_graphs.hpp"
#include "run/graph_cache.hpp"
#include "run/host_functions.hpp"
#include "run/inputs.hpp"
#include "run/placement.hpp"
#include "run/results.hpp"

namespace ingot::run {

/// Each of the manifest's weights on the device.
struct WeightTable {
  std::vector<device::Extent> extents;
  std::uint64_t version = 1; ///< changes whenever an address does
};

/// What one call brings, besides its inputs.
struct Call {
  const ingot_call_options& options;
  device::Queue queue;
  const WeightTable& weights;
  const WeightTable& state; ///< where the weights that the model writes are
  const HostFunctions& host_functions;
  std::size_t variant;
  std::uint64_t seed;
  Results& results;
  bool first = false; ///< of its entry, so it may wait for graphs to be built
};

/// How far a call has come when it needs more memory.
enum class Progress : std::uint8_t {
  fresh,    ///< it has queued nothing, so it can start again
  begun,    ///< it can only wait
  blocking, ///< it can't wait either: it holds communicators, for which the calls that have the memory may be waiting
};

/// Runs one program in one context, and remembers all that can spare the next call some work.
class Frame {
public:
  /// Grows the arena to so many bytes, or throws.
  using Reserve = std::function<void(std::int64_t, Progress)>;

  Frame(const Program& program, Environment& environment, const device::Arena& arena, Reserve reserve);
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame() = default;

  [[nodiscard]] Bindings& bindings() { return bindings_; }

  /// For inputs that match() has just accepted with this frame's bindings. Whatever can be checked before the first
  /// read, branch or loop is checked before anything is launched.
  void run(std::span<const ingot_value> inputs, const Call& call);
  /// Builds the graphs of the class that these records of the segment belong to. Gives their steps.
  std::size_t anticipate(std::size_t segment, const BoundSegment& bound, device::Stream stream);
  /// Returns whether there were any.
  bool drop_graphs();

private:
  void enqueue(std::span<const ingot_value> inputs, const Call& call);
  /// Waits for the stream, and throws if a kernel has reported a failed check.
  void await(const Call& call);
  void set_weights(const Call& call);
  void set_seeds(std::uint64_t seed);
  /// Returns whether the size of any temporary changed.
  bool size_temps(std::uint32_t stage);
  void place(std::uint32_t stage, bool resized, const Call& call);
  void choose_at_start();
  void choose_after_read(std::uint32_t stage, device::Stream stream);
  void allocate_outputs(std::uint32_t stage, const Call& call);

  /// `turn` counts the passes that the innermost loop has finished.
  void run_phases(std::span<const schedule::Phase> phases, const Call& call, std::int64_t turn,
                  bool first_is_bound = false);
  void run_work(const schedule::Phase& phase, const Call& call);
  /// The graph in which the device decides that step's branch or loop, if it can.
  device::Graph* flow_of(const Step& step, const Call& call);
  void run_loop(const schedule::Phase& phase, const LoopStep& loop, const Call& call);
  void bind_phase(const schedule::Phase& phase, const Call& call);
  /// Runs a step inside its NVTX range, and times it for a profiler.
  template <class Body> void watch(const Step& step, const device::Launch* launch, const Call& call, Body body);
  void run_segment(std::size_t segment, const schedule::Phase& phase, const Call& call);
  void launch_directly(std::size_t segment, Part part, const Call& call);
  void run_collective(const schedule::Phase::Work& work, const Call& call);
  void run_read(const Step& step, std::uint32_t stage, const Call& call, std::int64_t turn);
  /// The first of the elements that a read step takes, on the host.
  const std::byte* fetch(const Step& step, std::int64_t bytes, const Call& call);

  const Program& program_;
  Environment& environment_;
  device::Device& device_;
  const device::Arena& arena_;
  Reserve reserve_;
  bool graphs_;
  bool checks_; ///< some kernel can report

  Bindings bindings_;
  Collectives collectives_{program_, environment_, bindings_};
  Inputs inputs_;
  Placement placement_;
  std::vector<GraphCache> caches_;
  GraphCache heads_;
  std::unordered_map<const Step*, FlowGraphs> flows_;
  std::vector<std::int64_t> sizes_; ///< of each slot
  std::shared_ptr<const schedule::Layout> layout_;
  std::byte* base_ = nullptr; ///< the arena's address when the slots were placed
  bool placed_ = false;       ///< the slots' addresses agree with `sizes_`
  std::uint64_t weights_version_ = 0;
  std::vector<std::byte> scalars_;
  CheckReport report_;
};

} // namespace ingot::run

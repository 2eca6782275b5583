#pragma once

#include <atomic>

#include "batch/group.hpp"
#include "run/model.hpp"

namespace ingot::batch {

/// What the lanes of one entry count together.
struct Counters {
  using Counter = std::atomic<std::int64_t>;
  Counter calls; ///< that succeeded, like the next three
  Counter requests;
  Counter rows;
  Counter tokens; ///< with padding
  Counter splits; ///< calls of several requests that failed, and ran again in halves
  Counter queued_ns;
  std::atomic<bool> lost; ///< the GPU's context is gone
};

/// A stream, with the memory through which a batch goes to the device and back. One lane copies while another
/// computes. For one thread at a time.
class Lane {
public:
  Lane(run::Model& model, std::size_t entry, Counters& counters, bool sole_thread);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  /// Gives each request its outputs or its error. An error always comes from a call of that request alone.
  void run(const Group& group) noexcept;
  /// One call, which throws.
  void call(const Group& group);

private:
  void run_halves(std::span<Request* const> requests);
  void stage(const Group& group);
  /// Writes the requests' parts of an input that are, or else those that are not, in host memory.
  void join(const Group& group, std::size_t input, std::byte* to, bool from_host);
  void deliver(const Group& group);
  /// Copies each request's part of an output, if it is wanted in host memory, or else if it is not.
  void split(const Group& group, std::size_t output, std::byte* from, bool to_host);
  [[nodiscard]] bool is_used_in_place(const Group& group, std::size_t input) const;
  [[nodiscard]] const Batching::Input& rule(std::size_t input) const;
  void reserve(device::Memory& memory, std::int64_t bytes, bool pinned);

  run::Model& model_;
  std::size_t index_;
  const Entry& entry_;
  device::Device& device_;
  Counters& counters_;
  bool sole_thread_;
  device::Stream stream_;
  device::Memory pinned_inputs_;
  device::Memory device_inputs_;
  device::Memory pinned_outputs_;
  std::vector<ingot_value> inputs_;
  std::vector<std::int64_t> starts_; ///< of each input in its buffers, and then of each output
  run::Results results_;
};

} // namespace ingot::batch

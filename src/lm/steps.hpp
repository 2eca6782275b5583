#pragma once

#include <array>
#include <memory>
#include <span>

#include "device/memory.hpp"
#include "lm/request.hpp"
#include "run/model.hpp"

namespace ingot::lm {

/// What the device keeps of one sequence, and advances in each step. python/ingot/lm/_choose.py is the other side.
struct Row {
  std::int64_t token;    ///< the one that the next step reads
  std::int64_t position; ///< of that token
  std::int64_t first;    ///< the position of the prompt's last token
  std::int64_t end;      ///< the row has finished when its position gets here; a stop token brings it forward
  std::int64_t stream;   ///< of random numbers
  std::int64_t source_length;
};

// What a step gives a row in place of a token.
inline constexpr std::int32_t kFinished = -1;
inline constexpr std::int32_t kNotANumber = -2;

/// The device's side of generating: the cache, a stream, and calls of the package's entries. Every call has the same
/// addresses as the last of its kind, so that a graph replays it. All but the destructor need a Scope.
class Steps {
public:
  /// How many steps a GPU may be ahead of the host: enough to ride out a late wake-up, and few to waste after a stop.
  static constexpr std::size_t kAhead = 4;

  Steps(run::Model& model, const Description& description);
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;
  ~Steps();

  [[nodiscard]] std::int64_t cache_bytes() const;

  // These only queue work.
  /// Sets the options, and the rows from 0 on. `prompts` has one for each.
  void begin(const Request& request, std::span<const Row> rows, std::span<const Prompt> prompts);
  /// Puts a row's recurrent tensors as they are before any token; or with `all`, its keys and values too.
  void clear(std::size_t row, bool all = false);
  void encode(std::size_t row, std::span<const std::byte> source);
  void prefill(std::size_t row, std::span<const std::int32_t> tokens, std::size_t start);
  /// Advances the rows of the last begin(). At most kAhead steps may be waiting for receive().
  void decode();

  [[nodiscard]] std::size_t waiting() const { return queued_ - received_; }
  /// Waits for the oldest such step. Its tokens are valid until the next decode().
  std::span<const std::int32_t> receive();
  /// Waits for the last step's logits.
  void read_logits(float* logits);
  /// After a failure: drops the steps that are waiting.
  void abandon() noexcept;

private:
  struct Release {
    device::Device* device;
    void operator()(void* stream) const { device->destroy_stream(stream); }
    void operator()(std::byte* pinned) const { device->release_pinned(pinned); }
  };

  /// The host may reuse `bytes` at once.
  void upload(std::byte* to, std::span<const std::byte> bytes);
  device::Memory zeros(std::int64_t bytes);
  /// `sizes` must last until the call.
  void add_input(std::byte* data, DType dtype, std::span<const std::int64_t> sizes);
  /// With the inputs added so far, and then `count` rows of the cache.
  void call(std::size_t entry, std::size_t row, std::int64_t count, run::Results& results);
  [[nodiscard]] std::byte* slot(std::size_t step) const;

  run::Model& model_;
  const Description& description_;
  device::Device& device_;
  std::size_t prefill_;
  std::size_t decode_;
  std::size_t encode_;
  std::unique_ptr<void, Release> stream_;
  std::unique_ptr<std::byte, Release> arrivals_; ///< pinned: a slot of tokens for each step that may be waiting
  std::array<std::unique_ptr<device::Fence>, kAhead> arrived_;
  std::vector<device::Memory> cache_;
  std::vector<std::vector<std::int64_t>> cache_sizes_;
  device::Memory rows_, reals_, integers_, flags_, seen_, tokens_, source_;
  std::vector<ingot_value> inputs_;
  run::Results decoded_, unused_;
  std::int64_t batch_ = 0;
  bool sole_thread_ = false;
  std::size_t queued_ = 0;
  std::size_t received_ = 0;
};

} // namespace ingot::lm

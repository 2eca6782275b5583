#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "lm/steps.hpp"

namespace ingot::lm {

/// The loop that generates tokens. ingot_lm.h states the contracts. Making one needs a Scope.
///
/// Prompts run in waves of up to `max_batch`, each in its own row of the cache. A wave prefills all but the last token
/// of each prompt, row by row, and then decodes its rows together. The device chooses each token and feeds it to the
/// next step, so the host only keeps steps queued and reads what has come.
class Generator {
public:
  explicit Generator(run::Model& model);

  [[nodiscard]] const Description& description() const { return description_; }
  [[nodiscard]] ingot_lm_info info() const;

  void start(Request request);
  ingot_token next();
  void cancel() { cancelled_ = true; }
  void logits(Request request, float* logits);
  void reset();

private:
  /// What the host knows of a row.
  struct Sequence {
    Tokens cached; ///< what its cache has taken in
    std::vector<std::byte> source;
    std::int32_t last = 0; ///< the token that it takes in next
    std::int64_t left = 0; ///< tokens still to come
  };

  /// Runs `work` on the device. If that fails, the generation ends and what it may have damaged is forgotten.
  void guarded(const std::function<void()>& work);
  /// Returns false if it was cancelled.
  bool begin_wave();
  void prefill(std::size_t row, const Prompt& prompt);
  /// Takes in the oldest queued step.
  void receive();
  /// Takes in the steps that are still queued, since they change the cache, and drops their tokens.
  void finish_wave();
  [[nodiscard]] std::int64_t steps_left() const;

  run::Model& model_;
  Description description_;
  Steps steps_;
  std::vector<Sequence> sequences_;
  Request request_;
  std::size_t first_ = 0; ///< this wave's prompts
  std::size_t end_ = 0;
  std::deque<ingot_token> ready_;
  std::atomic<bool> cancelled_ = false;
  std::uint64_t updates_ = 0; ///< of the model's weights, when the cache was filled
  std::uint64_t reused_ = 0;
  std::uint64_t prefilled_ = 0;
  std::uint64_t generated_ = 0;
};

} // namespace ingot::lm

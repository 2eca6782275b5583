#pragma once

#include <chrono>
#include <cstdint>
#include <limits>

namespace ingot::batch {

inline constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

/// See ingot_batcher_options.
struct Policy {
  std::int64_t max_batch = kUnlimited;
  /// Without a bound, one long request among many short ones could be padded into any amount of memory.
  std::int64_t max_tokens = 1 << 16;
  std::chrono::microseconds max_delay{250};
  std::size_t streams = 0; ///< 0 for the default
  std::size_t max_queue = SIZE_MAX;
  bool sole_thread = false;
};

} // namespace ingot::batch

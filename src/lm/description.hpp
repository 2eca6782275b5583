#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/dtype.hpp"

namespace ingot::lm {

using Tokens = std::vector<std::int32_t>;

/// One tensor of the cache. The entries get it with an axis of rows in front, one row for each sequence.
struct CacheTensor {
  DType dtype = DType::float32;
  std::vector<std::int64_t> sizes;
  std::int64_t row_bytes = 0;
  bool recurrent = false; ///< it sums up all the tokens so far, so it cannot go back to fewer
};

struct Sampling {
  double temperature = 0;
  std::int64_t top_k = 0; ///< 0 is no limit
  double top_p = 1;
  double repetition_penalty = 1;
  Tokens stop_tokens;
};

/// A package's `lm.json`, as docs/internals/generation.md gives it.
struct Description {
  /// Throws Fault::package.
  explicit Description(std::string_view text);

  [[nodiscard]] bool has_encoder() const { return max_source_length != 0 || source_features != 0; }

  std::int64_t vocabulary = 0;
  std::int64_t max_length = 0;
  std::int64_t max_batch = 0;
  std::int64_t chunk = 0; ///< the most tokens in one call of `prefill`
  std::vector<CacheTensor> cache;
  bool recurrent = false;
  std::int64_t max_source_length = 0;
  std::int64_t source_vocabulary = 0;
  std::vector<std::int64_t> source_sizes; ///< of features
  std::int64_t source_features = 0;
  Tokens start_tokens;
  Tokens suppressed;
  Tokens suppressed_first;
  Sampling sampling;
};

} // namespace ingot::lm

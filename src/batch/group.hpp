#pragma once

#include "batch/policy.hpp"
#include "batch/request.hpp"
#include "plan/plan.hpp"

namespace ingot::batch {

/// How large a batch may be. A request that is larger by itself runs alone.
struct Limits {
  /// Also within the sizes that the entry was exported for.
  Limits(const Entry& entry, std::int64_t rows, std::int64_t max_tokens);

  std::vector<std::int64_t> joined; ///< for each input, what the requests' lengths along its axis may add up to
  std::int64_t tokens;
};

/// Admitted requests that share one call, and the sizes of its inputs.
class Group {
public:
  Group(const Entry& entry, Request& first);

  /// Says whether the request could join.
  bool add(Request& request, const Limits& limits);
  /// Whether a limit has been reached.
  [[nodiscard]] bool full(const Limits& limits) const;

  [[nodiscard]] std::span<Request* const> requests() const { return requests_; }
  [[nodiscard]] std::int64_t rows() const;
  /// Padding counts.
  [[nodiscard]] std::int64_t tokens() const;
  /// Of an input that is a tensor.
  [[nodiscard]] const std::vector<std::int64_t>& sizes(std::size_t input) const { return sizes_[input]; }

private:
  using Sizes = std::vector<std::vector<std::int64_t>>;
  [[nodiscard]] std::int64_t length(const Sizes& sizes, std::size_t input) const;
  [[nodiscard]] std::int64_t tokens(const Sizes& sizes) const;

  const Batching* batching_; ///< null where requests run apart
  std::vector<Request*> requests_;
  Sizes sizes_;
  Sizes trial_;
};

/// The size that a request's tokens would be padded to alone, or 0 where nothing is padded.
std::int64_t padded_length(const Batching& batching, const Request& request);

} // namespace ingot::batch

#pragma once

#include <utility>

#include "run/environment.hpp"

namespace ingot::run {

/// Bytes that one owner holds of a model's budget.
class Charge {
public:
  /// They count in both `total`, which the budget bounds, and `kind`.
  Charge(Counters::Counter& total, Counters::Counter& kind) : total_(total), kind_(kind) {}
  Charge(Charge&& other) noexcept : total_(other.total_), kind_(other.kind_), bytes_(std::exchange(other.bytes_, 0)) {}
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge() { lower_to(0); }

  /// False, with nothing changed, when the total would pass `limit`.
  [[nodiscard]] bool raise_to(std::int64_t bytes, std::int64_t limit) {
    const std::int64_t more = bytes - bytes_;
    std::int64_t seen = total_;
    do {
      if (more > limit - seen) {
        return false;
      }
    } while (!total_.compare_exchange_weak(seen, seen + more));
    kind_ += more;
    bytes_ = bytes;
    return true;
  }

  void lower_to(std::int64_t bytes) {
    kind_ -= bytes_ - bytes;
    total_ -= bytes_ - bytes;
    bytes_ = bytes;
  }

private:
  Counters::Counter& total_;
  Counters::Counter& kind_;
  std::int64_t bytes_ = 0;
};

} // namespace ingot::run

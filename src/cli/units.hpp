#pragma once

#include <iomanip>
#include <string>
#include <string_view>

#include "base/error.hpp"

namespace ingot::cli {

/// Such as "12.5 us" or "1.25 ms".
inline std::string print_time(double microseconds) {
  const bool small = microseconds < 1000;
  return concat(std::fixed, std::setprecision(small ? 1 : 2), small ? microseconds : microseconds / 1000,
                small ? " us" : " ms");
}

/// Such as "812.4 GB/s". Empty when no time passed.
inline std::string print_rate(double amount, double microseconds, std::string_view unit) {
  if (microseconds <= 0) {
    return "";
  }
  std::string_view prefixes = "MGTP";
  double rate = amount / microseconds;
  while (rate >= 1000 && prefixes.size() > 1) {
    rate /= 1000;
    prefixes.remove_prefix(1);
  }
  return concat(std::fixed, std::setprecision(rate < 10 ? 2 : 1), rate, ' ', prefixes.front(), unit);
}

} // namespace ingot::cli

#pragma once

// Single values of the floating types that C++20 lacks.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace ingot::device {

struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity = true; ///< without it, only the all-ones pattern is NaN

  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] constexpr std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  [[nodiscard]] constexpr std::uint32_t infinity() const { return sign() - (1U << mantissa_bits); }
};

inline constexpr SmallFloat kFloat16{5, 10};
inline constexpr SmallFloat kBFloat16{8, 7};
inline constexpr SmallFloat kFloat8E5M2{5, 2};
inline constexpr SmallFloat kFloat8E4M3{4, 3, false};

/// Rounds to nearest, ties to even. For a format with infinities.
inline std::uint32_t encode(SmallFloat format, double value) {
  const std::uint32_t sign = std::signbit(value) ? format.sign() : 0;
  if (!std::isfinite(value)) {
    return sign | format.infinity() | (std::isnan(value) ? 1U << (format.mantissa_bits - 1) : 0);
  }
  const int exponent = std::max(std::ilogb(value), 1 - format.bias());
  const auto units =
      static_cast<std::uint32_t>(std::rint(std::ldexp(std::abs(value), format.mantissa_bits - exponent)));
  // The leading one in `units` adds itself to the exponent, and so does a carry from rounding.
  const auto bits = (static_cast<std::uint32_t>(exponent + format.bias() - 1) << format.mantissa_bits) + units;
  return sign | std::min(bits, format.infinity());
}

inline double decode(SmallFloat format, std::uint32_t bits) {
  const std::uint32_t magnitude = bits & (format.sign() - 1);
  const double sign = (bits & format.sign()) != 0 ? -1 : 1;
  if (format.has_infinity ? magnitude > format.infinity() : magnitude == format.sign() - 1) {
    return std::numeric_limits<double>::quiet_NaN();
  }
  if (format.has_infinity && magnitude == format.infinity()) {
    return sign * std::numeric_limits<double>::infinity();
  }
  const std::uint32_t exponent = std::max(magnitude >> format.mantissa_bits, 1U);
  const std::uint32_t units = magnitude - ((exponent - 1) << format.mantissa_bits);
  return sign * std::ldexp(units, static_cast<int>(exponent) - format.bias() - format.mantissa_bits);
}

} // namespace ingot::device

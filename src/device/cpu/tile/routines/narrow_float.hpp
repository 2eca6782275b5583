// The floats of 16 and 8 bits, converted without branches and as a GPU converts them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace ingot::tile {

/// A `finite` format spends no code on infinity: its only NaN has every bit set.
template <int exponent_bits, int fraction_bits, bool finite> struct FloatFormat {
  static float decode(uint32_t code) {
    if constexpr (exponent_bits == 8) {
      return std::bit_cast<float>(code << dropped);
    }
    const uint32_t magnitude = code & all_ones;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * unit);
    uint32_t bits = magnitude < one_exponent ? subnormal : (magnitude << dropped) + rebias;
    bits = magnitude > largest ? (magnitude << dropped) | float_infinity : bits;
    return std::bit_cast<float>(bits | (code >> sign_bit << 31));
  }

  /// A NaN keeps the top of its payload, so that decoding and encoding give back the same bits.
  template <bool toward_zero = false> static uint32_t encode(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & ~float_sign;
    const uint32_t nudge = toward_zero ? 0 : (1U << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1);
    uint32_t code = (magnitude - rebias + nudge) >> dropped;
    if constexpr (exponent_bits != 8) {
      const float small = std::bit_cast<float>(std::min(magnitude, least_normal)) * (1 / unit);
      // Adding 2^23 leaves a float no fraction bits, so the addition itself rounds to even.
      const auto subnormal = static_cast<int32_t>(toward_zero ? small : (small + 0x1p23F) - 0x1p23F);
      code = magnitude < least_normal ? subnormal : code;
    }
    code = std::min(code, toward_zero && magnitude < float_infinity ? largest : largest + 1);
    const uint32_t payload = (magnitude >> dropped) & (one_exponent - 1);
    const uint32_t nan = (largest + 1) | (payload != 0 ? payload : one_exponent / 2);
    return (magnitude > float_infinity ? nan : code) | (bits >> 31 << sign_bit);
  }

  /// The floats of 8 bits saturate at their largest finite value.
  template <bool toward_zero> static float round(float value) {
    if constexpr (sign_bit == 7) {
      constexpr auto limit = std::bit_cast<float>((largest << dropped) + rebias);
      value = value > limit ? limit : value;
      value = value < -limit ? -limit : value;
    }
    return decode(encode<toward_zero>(value));
  }

private:
  static constexpr uint32_t float_sign = 1U << 31;
  static constexpr uint32_t float_infinity = 0xffU << 23;
  static constexpr int sign_bit = exponent_bits + fraction_bits;
  static constexpr int dropped = 23 - fraction_bits;
  static constexpr uint32_t all_ones = (1U << sign_bit) - 1;
  static constexpr uint32_t one_exponent = 1U << fraction_bits;
  static constexpr uint32_t largest = finite ? all_ones - 1 : all_ones - one_exponent;
  static constexpr uint32_t rebias = (128U - (1U << (exponent_bits - 1))) << 23;
  static constexpr uint32_t least_normal = rebias + (1U << 23);
  static constexpr float unit = std::bit_cast<float>(least_normal) / one_exponent;
};

using Float16 = FloatFormat<5, 10, false>;
using BFloat16 = FloatFormat<8, 7, false>;
using Float8E5M2 = FloatFormat<5, 2, false>;
using Float8E4M3 = FloatFormat<4, 3, true>;

} // namespace ingot::tile

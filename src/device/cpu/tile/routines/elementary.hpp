// The float functions that models spend their time in, without branches so that they vectorise.
// Each is within 3 units in the last place. The polynomials are minimax fits, highest power first.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

namespace ingot::tile::elementary {

template <class... Rest> float polynomial(float x, float highest, Rest... rest) {
  float sum = highest;
  ((sum = sum * x + rest), ...);
  return sum;
}

/// A NaN passes through.
inline float clamp(float x, float low, float high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

// Adding this to a float of magnitude below 2^22 rounds it to an integer, which is left in the low bits.
constexpr float rounder = 0x1.8p23F;
// ln 2 in two parts, of which the first has so few bits that its product with an exponent is exact.
constexpr float ln2_high = 0x1.62e4p-1F;
constexpr float ln2_low = 0x1.7f7d1cp-20F;

/// e^r * 2^n for |r| <= ln(2) / 2, given n + rounder. Two factors reach the subnormals and infinity.
inline float scaled_exp(float r, float shifted) {
  const float power = 1 + (r + r * r * polynomial(r, 0.00139505218F, 0.00836890843F, 0.041666206F, 0.166665182F, 0.5F));
  const auto n = static_cast<int32_t>(std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(rounder));
  const auto two_to = [](int32_t k) { return std::bit_cast<float>((static_cast<uint32_t>(k) + 127) << 23); };
  return power * two_to(n >> 1) * two_to(n - (n >> 1));
}

// Masked lanes are often -inf. They go round the arithmetic, where an underflow would cost a hundred cycles.
inline float exp(float x) {
  const bool vanishes = x < -104;
  const float inside = vanishes ? 0 : (x > 89 ? 89 : x);
  const float shifted = inside * std::numbers::log2e_v<float> + rounder;
  const float n = shifted - rounder;
  const float result = scaled_exp((inside - n * ln2_high) - n * ln2_low, shifted);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(result) & (vanishes ? 0 : ~0U));
}

inline float exp2(float x) {
  const bool vanishes = x < -150;
  const float inside = vanishes ? 0 : (x > 129 ? 129 : x);
  const float shifted = inside + rounder;
  const float result = scaled_exp((inside - (shifted - rounder)) * std::numbers::ln2_v<float>, shifted);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(result) & (vanishes ? 0 : ~0U));
}

template <bool base_two> float log(float x) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  constexpr auto root_half = std::bit_cast<uint32_t>(std::numbers::sqrt2_v<float> / 2);
  const bool subnormal = x < std::numeric_limits<float>::min();
  const uint32_t bits = std::bit_cast<uint32_t>(x * (subnormal ? 0x1p24F : 1)) - root_half;
  const auto n = static_cast<float>((static_cast<int32_t>(bits) >> 23) - (subnormal ? 24 : 0));
  // ln(1 + f) = 2 atanh(s), and 2s = f - sf keeps the leading term exact.
  const float f = std::bit_cast<float>((bits & 0x7fffff) + root_half) - 1;
  const float s = f / (2 + f);
  const float ln = f - s * (f - s * s * polynomial(s * s, 0.29874599F, 0.399774432F, 0.666667759F));
  float result = base_two ? n + ln * std::numbers::log2e_v<float> : n * ln2_high + (ln + n * ln2_low);
  result = x < infinity ? result : x;
  result = x == 0 ? -infinity : result;
  return x < 0 ? std::numeric_limits<float>::quiet_NaN() : result;
}

inline float tanh(float x) {
  const float a = clamp(std::fabs(x), 0, 10);
  const float z = a * a;
  const float near =
      a + a * z * polynomial(z, -0.00572081236F, 0.0206537992F, -0.0537444279F, 0.133315012F, -0.333332837F);
  const float far = 1 - 2 / (exp(2 * a) + 1);
  return std::copysign(a < 0.625F ? near : far, x);
}

inline float erf(float x) {
  const float a = clamp(std::fabs(x), 0, 4);
  const float near = a + a * polynomial(a * a, 7.8891193e-05F, -0.000802084105F, 0.00518953521F, -0.0268544443F,
                                        0.112836003F, -0.37612626F, 0.128379166F);
  const float far = 1 - exp(polynomial(a - 1, -2.16868502e-05F, 0.000289528427F, -0.00201196736F, 0.0100464532F,
                                       -0.0415634811F, -0.843107104F, -2.63896751F, -1.84960556F));
  return std::copysign(a < 1 ? near : far, x);
}

} // namespace ingot::tile::elementary

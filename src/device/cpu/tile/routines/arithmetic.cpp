// Integer and float arithmetic. Nothing here traps or is undefined: masked-off lanes hold anything at all.
#include <bit>
#include <cmath>
#include <type_traits>

#include "device/cpu/tile/routines/routines.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

using i32 = int32_t;
using i64 = int64_t;
using u32 = uint32_t;
using u64 = uint64_t;

template <class T> T add(T a, T b) { return a + b; }
template <class T> T sub(T a, T b) { return a - b; }
template <class T> T mul(T a, T b) { return a * b; }
template <class T> T divide(T a, T b) { return a / b; }
template <class T> T negate(T a) { return -a; }
template <class T> T fused(T a, T b, T c) { return std::fma(a, b, c); }
template <class T> T bit_and(T a, T b) { return a & b; }
template <class T> T bit_or(T a, T b) { return a | b; }
template <class T> T bit_xor(T a, T b) { return a ^ b; }
template <class T> T least(T a, T b) { return a < b ? a : b; }
template <class T> T greatest(T a, T b) { return a > b ? a : b; }
template <class T> T least_number(T a, T b) { return std::isnan(b) ? a : least(a, b); }
template <class T> T greatest_number(T a, T b) { return std::isnan(b) ? a : greatest(a, b); }
template <class T> T least_or_nan(T a, T b) { return std::isnan(a) ? a : least(a, b); }
template <class T> T greatest_or_nan(T a, T b) { return std::isnan(a) ? a : greatest(a, b); }
template <class T> T float_abs(T a) { return std::fabs(a); }
template <class T> T float_rem(T a, T b) { return std::fmod(a, b); }
template <class T> T copy_sign(T a, T b) { return std::copysign(a, b); }
template <class T> i32 equal(T a, T b) { return a == b ? -1 : 0; }
template <class T> i32 unequal(T a, T b) { return a != b ? -1 : 0; }
template <class T> i32 less(T a, T b) { return a < b ? -1 : 0; }
template <class T> i32 at_most(T a, T b) { return a <= b ? -1 : 0; }
template <class T> T choose(i32 condition, T a, T b) { return condition != 0 ? a : b; }
template <class T> u64 offset(u64 base, T index, u64 scale) { return base + static_cast<u64>(index) * scale; }

template <class U> constexpr U top_bit = 8 * sizeof(U) - 1;
template <class U> U integer_abs(U a) { return a >> top_bit<U> != 0 ? -a : a; }
template <class U> U shift_left(U a, U by) { return by > top_bit<U> ? 0 : a << (by & top_bit<U>); }
template <class U> U shift_right(U a, U by) { return by > top_bit<U> ? 0 : a >> (by & top_bit<U>); }
template <class S, class U> S shift_signed(S a, U by) { return a >> static_cast<S>(least(by, top_bit<U>)); }
template <class U> U leading_zeros(U a) { return std::countl_zero(a); }
template <class U> U ones(U a) { return std::popcount(a); }

u32 high_product(u32 a, u32 b) { return static_cast<u32>(u64{a} * b >> 32); }
u64 high_product_wide(u64 a, u64 b) { return static_cast<u64>(static_cast<__uint128_t>(a) * b >> 64); }

// A double holds the quotient of two 32-bit integers closely enough to truncate it, and has a vector division.
i32 quotient(i32 a, i32 b) {
  const double exact = static_cast<double>(a) / static_cast<double>(b);
  const double wrapped = exact < 0x1p31 ? exact : -0x1p31;
  return static_cast<i32>(b == 0 ? -1.0 : wrapped);
}
u32 remainder(i32 a, i32 b) { return static_cast<u32>(a) - static_cast<u32>(quotient(a, b)) * static_cast<u32>(b); }

template <class U> U unsigned_quotient(U a, U b) { return b == 0 ? ~U{0} : a / b; }
template <class U> U unsigned_remainder(U a, U b) { return b == 0 ? a : a % b; }

u64 quotient_wide(i64 a, i64 b) {
  if (b == 0 || b == -1) {
    return b == 0 ? ~u64{0} : -static_cast<u64>(a);
  }
  return a / b;
}
u64 remainder_wide(i64 a, i64 b) { return static_cast<u64>(a) - quotient_wide(a, b) * static_cast<u64>(b); }

template <auto... functions> std::array<Routine, 4> all() { return {lanewise<functions>()...}; }
template <auto... functions> std::array<Routine, 4> floats() { return {nullptr, nullptr, lanewise<functions>()...}; }
template <auto... functions> std::array<Routine, 4> slow() { return {one_by_one<functions>()...}; }

} // namespace

std::vector<Function> arithmetic_functions() {
  using enum Function::Trait;
  return {
      {"add", 2, none, all<add<u32>, add<u64>, add<float>, add<double>>()},
      {"sub", 2, none, all<sub<u32>, sub<u64>, sub<float>, sub<double>>()},
      {"mul", 2, none, all<mul<u32>, mul<u64>, mul<float>, mul<double>>()},
      {"div",
       2,
       none,
       {lanewise<quotient>(), one_by_one<quotient_wide>(), lanewise<divide<float>>(), lanewise<divide<double>>()}},
      {"rem",
       2,
       exact,
       {lanewise<remainder>(), one_by_one<remainder_wide>(), one_by_one<float_rem<float>>(),
        one_by_one<float_rem<double>>()}},
      {"udiv", 2, is_unsigned, slow<unsigned_quotient<u32>, unsigned_quotient<u64>>()},
      {"urem", 2, is_unsigned, slow<unsigned_remainder<u32>, unsigned_remainder<u64>>()},
      {"umulhi", 2, only_full_width, {lanewise<high_product>(), one_by_one<high_product_wide>()}},
      {"neg", 1, exact, floats<negate<float>, negate<double>>()},
      {"abs", 1, none, all<integer_abs<u32>, integer_abs<u64>, float_abs<float>, float_abs<double>>()},
      {"copysign", 2, exact, floats<copy_sign<float>, copy_sign<double>>()},
      {"fma", 3, none, floats<fused<float>, fused<double>>()},
      {"and", 2, exact, all<bit_and<u32>, bit_and<u64>>()},
      {"or", 2, exact, all<bit_or<u32>, bit_or<u64>>()},
      {"xor", 2, exact, all<bit_xor<u32>, bit_xor<u64>>()},
      {"shl", 2, none, all<shift_left<u32>, shift_left<u64>>()},
      {"shr", 2, exact, all<shift_signed<i32, u32>, shift_signed<i64, u64>>()},
      {"ushr", 2, is_unsigned, all<shift_right<u32>, shift_right<u64>>()},
      {"clz", 1, only_full_width, slow<leading_zeros<u32>, leading_zeros<u64>>()},
      {"popcount", 1, only_full_width, slow<ones<u32>, ones<u64>>()},
      {"min", 2, exact, all<least<i32>, least<i64>, least_number<float>, least_number<double>>()},
      {"max", 2, exact, all<greatest<i32>, greatest<i64>, greatest_number<float>, greatest_number<double>>()},
      {"minimum", 2, exact, floats<least_or_nan<float>, least_or_nan<double>>()},
      {"maximum", 2, exact, floats<greatest_or_nan<float>, greatest_or_nan<double>>()},
      // Sign extension keeps the unsigned order, so these take narrow integers as they are.
      {"umin", 2, exact, all<least<u32>, least<u64>>()},
      {"umax", 2, exact, all<greatest<u32>, greatest<u64>>()},
      {"ult", 2, compares, all<less<u32>, less<u64>>()},
      {"ule", 2, compares, all<at_most<u32>, at_most<u64>>()},
      {"eq", 2, compares, all<equal<i32>, equal<i64>, equal<float>, equal<double>>()},
      {"ne", 2, compares, all<unequal<i32>, unequal<i64>, unequal<float>, unequal<double>>()},
      {"lt", 2, compares, all<less<i32>, less<i64>, less<float>, less<double>>()},
      {"le", 2, compares, all<at_most<i32>, at_most<i64>, at_most<float>, at_most<double>>()},
  };
}

Routine select_routine(bool wide) { return wide ? lanewise<choose<u64>>() : lanewise<choose<u32>>(); }

Routine pick_routine(bool lesser) { return lesser ? lanewise<least<float>>() : lanewise<greatest<float>>(); }

Routine offset_routine(bool wide_index) { return wide_index ? lanewise<offset<i64>>() : lanewise<offset<i32>>(); }

} // namespace ingot::tile

#include <cmath>
#include <limits>

#include "base/error.hpp"
#include "device/cpu/tile/routines/narrow_float.hpp"
#include "device/cpu/tile/routines/routines.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

template <class From, class To> To cast(From value) { return static_cast<To>(value); }

template <class From, class To> To saturate(From value) {
  using Limits = std::numeric_limits<To>;
  constexpr From past_end = static_cast<From>(To{1} << (Limits::digits - 1)) * 2;
  constexpr auto lowest = static_cast<From>(Limits::min());
  const From raised = value < lowest ? lowest : value;
  const auto inside = static_cast<To>(raised < past_end ? raised : 0);
  return value >= past_end ? Limits::max() : inside;
}

uint32_t toward_zero(double value) {
  const auto nearest = static_cast<float>(value);
  return std::bit_cast<uint32_t>(nearest) - (std::fabs(static_cast<double>(nearest)) > std::fabs(value) ? 1 : 0);
}

uint32_t to_odd(double value) {
  const uint32_t bits = toward_zero(value);
  return bits | (static_cast<double>(std::bit_cast<float>(bits)) != value ? 1 : 0);
}

int32_t sign_extend(uint32_t value, int32_t high_bits) {
  return static_cast<int32_t>(value << (high_bits & 31)) >> (high_bits & 31);
}

template <class Format> NarrowFloat routines_of() {
  return {lanewise<Format::decode>(), lanewise<Format::template encode<false>>(),
          lanewise<Format::template round<false>>(), one_by_one<Format::template round<true>>()};
}

} // namespace

Routine cast_routine(Cast kind) {
  switch (kind) {
  case Cast::i32_i64:
    return lanewise<cast<int32_t, int64_t>>();
  case Cast::u32_i64:
    return lanewise<cast<uint32_t, int64_t>>();
  case Cast::i64_i32:
    return lanewise<cast<int64_t, int32_t>>();
  case Cast::i32_f32:
    return lanewise<cast<int32_t, float>>();
  case Cast::i64_f32:
    return lanewise<cast<int64_t, float>>();
  case Cast::u64_f32:
    return one_by_one<cast<uint64_t, float>>();
  case Cast::i32_f64:
    return lanewise<cast<int32_t, double>>();
  case Cast::i64_f64:
    return lanewise<cast<int64_t, double>>();
  case Cast::u64_f64:
    return one_by_one<cast<uint64_t, double>>();
  case Cast::f32_i32:
    return lanewise<saturate<float, int32_t>>();
  case Cast::f64_i32:
    return lanewise<saturate<double, int32_t>>();
  case Cast::f64_u32:
    return one_by_one<saturate<double, uint32_t>>();
  case Cast::f64_i64:
    return lanewise<saturate<double, int64_t>>();
  case Cast::f64_u64:
    return one_by_one<saturate<double, uint64_t>>();
  case Cast::f32_f64:
    return lanewise<cast<float, double>>();
  case Cast::f64_f32:
    return lanewise<cast<double, float>>();
  case Cast::f64_f32_toward_zero:
    return one_by_one<toward_zero>();
  case Cast::f64_f32_odd:
    return lanewise<to_odd>();
  case Cast::sign_extend:
    return lanewise<sign_extend>();
  }
  fail(Fault::internal, "tile executor: no such cast");
}

NarrowFloat narrow_float(Element element) {
  switch (element) {
  case Element::f16:
    return routines_of<Float16>();
  case Element::bf16:
    return routines_of<BFloat16>();
  case Element::f8e5m2:
    return routines_of<Float8E5M2>();
  case Element::f8e4m3:
    return routines_of<Float8E4M3>();
  default:
    fail(Fault::internal, "tile executor: ", name_of(element), " is not a narrow float");
  }
}

} // namespace ingot::tile

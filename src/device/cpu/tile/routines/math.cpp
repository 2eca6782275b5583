// The functions of a maths library. The common ones vectorise in f32; the rest are computed in f64, one by one.
#include <cfenv>
#include <cmath>

#include "device/cpu/tile/routines/elementary.hpp"
#include "device/cpu/tile/routines/routines.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double pi = std::numbers::pi;
constexpr double half_root_pi = 0.5 / std::numbers::inv_sqrtpi;

/// e^(x^2) erfc(x), by its asymptotic series where the two factors would overflow and underflow.
double erfcx(double x) {
  if (x < 25) {
    const double square = x * x;
    return x < -27 ? infinity : std::exp(square) * (1 + std::fma(x, x, -square)) * std::erfc(x);
  }
  double sum = 1;
  for (int k = 8; k > 0; --k) {
    sum = 1 - sum * (2 * k - 1) / (2 * x * x);
  }
  return sum * std::numbers::inv_sqrtpi / x;
}

constexpr int newton_steps = 7;

double erfinv_near_zero(double y) {
  double x = y * half_root_pi;
  for (int step = 0; step < newton_steps; ++step) {
    x -= (std::erf(x) - y) * half_root_pi * std::exp(x * x);
  }
  return std::copysign(x, y);
}

/// For y up to 1/2. Newton's method runs on ln erfc, which is nearly a parabola.
double erfcinv_tail(double y) {
  if (y == 0) {
    return infinity;
  }
  double x = std::sqrt(-std::log(y));
  for (int step = 0; step < newton_steps; ++step) {
    x += (std::log(erfcx(x)) - x * x - std::log(y)) * half_root_pi * erfcx(x);
  }
  return x;
}

double erfinv(double y) {
  return std::fabs(y) < 0.5 ? erfinv_near_zero(y) : std::copysign(erfcinv_tail(1 - std::fabs(y)), y);
}

double erfcinv(double y) { return y < 0.5 ? erfcinv_tail(y) : erfinv(1 - y); }

/// The modified Bessel function of order 0 or 1. Every term of its series is positive, so nothing cancels.
template <int order> double bessel_i(double x) {
  double term = order == 0 ? 1 : x / 2;
  double sum = term;
  for (int k = 1; std::fabs(term) > std::fabs(sum) * 0x1p-55; ++k) {
    term *= x * x / (4.0 * k * (k + order));
    sum += term;
  }
  return std::isnan(x) ? x : sum;
}

double sinpi(double x) {
  const double turn = std::remainder(x, 2);
  return std::sin(pi * (std::fabs(turn) > 0.5 ? std::copysign(1.0, turn) - turn : turn));
}

double cospi(double x) { return std::sin(pi * (0.5 - std::fabs(std::remainder(x, 2)))); }

// std::lgamma writes a global.
double log_gamma(double x) {
  int sign = 0;
  return ::lgamma_r(x, &sign);
}

int small_integer(double n) { return static_cast<int>(std::fmax(-0x1p16, std::fmin(n, 0x1p16))); }
double scale(double x, double n) { return std::ldexp(x, small_integer(n)); }
double bessel_jn(double n, double x) { return n < 0 ? std::nan("") : ::jn(small_integer(n), x); }
double bessel_yn(double n, double x) { return n < 0 ? std::nan("") : ::yn(small_integer(n), x); }

float sine(float x) { return std::sin(x); }
float cosine(float x) { return std::cos(x); }
template <class T> T next_after(T a, T b) { return std::nextafter(a, b); }
template <class T> T root(T x) { return std::sqrt(x); }
template <class T> T inverse_root(T x) { return 1 / std::sqrt(x); }
template <class T> T down(T x) { return std::floor(x); }
template <class T> T up(T x) { return std::ceil(x); }
template <class T> T inward(T x) { return std::trunc(x); }
template <class T> T to_even(T x) { return std::nearbyint(x); }
template <class T> T multiply_add(T a, T b, T c) { return std::fma(a, b, c); }
template <class T> T ratio(T a, T b) { return a / b; }

using Unary = double (*)(double);
using Binary = double (*)(double, double);

template <Unary function> float in_double(float x) { return static_cast<float>(function(double{x})); }
template <Binary function> float in_double2(float a, float b) {
  return static_cast<float>(function(double{a}, double{b}));
}
template <Unary function> double forward(double x) { return function(x); }
template <Binary function> double forward2(double a, double b) { return function(a, b); }

template <Unary function> Function unary(std::string_view name, Routine f32 = one_by_one<in_double<function>>()) {
  return {name, 1, Function::none, {nullptr, nullptr, f32, one_by_one<forward<function>>()}};
}

template <Binary function> Function binary(std::string_view name) {
  return {name,
          2,
          Function::none,
          {nullptr, nullptr, one_by_one<in_double2<function>>(), one_by_one<forward2<function>>()}};
}

template <auto f32, auto f64> Function vector(std::string_view name, unsigned traits) {
  return {name, 1, traits, {nullptr, nullptr, lanewise<f32>(), lanewise<f64>()}};
}

// The call through a volatile pointer keeps the compiler from moving arithmetic across the change of mode.
template <int mode, auto function> void run_rounded(const Step& step, Frame& frame) {
  const volatile Routine routine = one_by_one<function>();
  const int before = std::fegetround();
  std::fesetround(mode);
  routine(step, frame);
  std::fesetround(before);
}

template <int mode, auto f32, auto f64> Function rounded(std::string_view name) {
  return {name,
          Lanewise<f32>::arity,
          Function::only_full_width,
          {nullptr, nullptr, run_rounded<mode, f32>, run_rounded<mode, f64>}};
}

} // namespace

std::vector<Function> math_functions() {
  return {
      vector<root<float>, root<double>>("sqrt", Function::none),
      vector<inverse_root<float>, inverse_root<double>>("rsqrt", Function::none),
      vector<down<float>, down<double>>("floor", Function::exact),
      vector<up<float>, up<double>>("ceil", Function::exact),
      vector<inward<float>, inward<double>>("trunc", Function::exact),
      vector<to_even<float>, to_even<double>>("rint", Function::exact),
      unary<::exp>("exp", lanewise<elementary::exp>()),
      unary<::exp2>("exp2", lanewise<elementary::exp2>()),
      unary<::log>("log", lanewise<elementary::log<false>>()),
      unary<::log2>("log2", lanewise<elementary::log<true>>()),
      unary<::tanh>("tanh", lanewise<elementary::tanh>()),
      unary<::erf>("erf", lanewise<elementary::erf>()),
      unary<::sin>("sin", one_by_one<sine>()),
      unary<::cos>("cos", one_by_one<cosine>()),
      unary<::round>("round"),
      unary<::exp10>("exp10"),
      unary<::expm1>("expm1"),
      unary<::log10>("log10"),
      unary<::log1p>("log1p"),
      unary<::logb>("logb"),
      unary<::cbrt>("cbrt"),
      unary<::tan>("tan"),
      unary<::asin>("asin"),
      unary<::acos>("acos"),
      unary<::atan>("atan"),
      unary<::sinh>("sinh"),
      unary<::cosh>("cosh"),
      unary<::asinh>("asinh"),
      unary<::acosh>("acosh"),
      unary<::atanh>("atanh"),
      unary<sinpi>("sinpi"),
      unary<cospi>("cospi"),
      unary<::erfc>("erfc"),
      unary<erfcx>("erfcx"),
      unary<erfinv>("erfinv"),
      unary<erfcinv>("erfcinv"),
      unary<log_gamma>("lgamma"),
      unary<::tgamma>("tgamma"),
      unary<::j0>("j0"),
      unary<::j1>("j1"),
      unary<::y0>("y0"),
      unary<::y1>("y1"),
      unary<bessel_i<0>>("i0"),
      unary<bessel_i<1>>("i1"),
      binary<bessel_jn>("jn"),
      binary<bessel_yn>("yn"),
      binary<::pow>("pow"),
      binary<::atan2>("atan2"),
      binary<::hypot>("hypot"),
      binary<::remainder>("remainder"),
      binary<scale>("ldexp"),
      {"nextafter",
       2,
       Function::only_full_width,
       {nullptr, nullptr, one_by_one<next_after<float>>(), one_by_one<next_after<double>>()}},
      rounded<FE_DOWNWARD, multiply_add<float>, multiply_add<double>>("fma_rd"),
      rounded<FE_UPWARD, multiply_add<float>, multiply_add<double>>("fma_ru"),
      rounded<FE_TOWARDZERO, multiply_add<float>, multiply_add<double>>("fma_rz"),
      rounded<FE_DOWNWARD, ratio<float>, ratio<double>>("div_rd"),
      rounded<FE_UPWARD, ratio<float>, ratio<double>>("div_ru"),
      rounded<FE_TOWARDZERO, ratio<float>, ratio<double>>("div_rz"),
      rounded<FE_DOWNWARD, root<float>, root<double>>("sqrt_rd"),
      rounded<FE_UPWARD, root<float>, root<double>>("sqrt_ru"),
      rounded<FE_TOWARDZERO, root<float>, root<double>>("sqrt_rz"),
  };
}

} // namespace ingot::tile

#include "compiler/ir/op.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace ingot::compiler {
namespace {

using enum Takes;

constexpr auto kOps = std::to_array<OpInfo>({
    {"input"},
    {"empty", -1, anything, 0},
    {"constant", -1, anything, 0},
    {"real", -1, anything, 0},
    {"index"},
    {"view", -1, anything, 0},
    {"pad", -1, anything, 2},
    {"gather", -1, anything, 4},
    {"scatter"},
    {"reduce"},
    {"scan"},
    {"matmul"},
    {"convolution"},
    {"attention"},
    {"scores", -1, anything, 0},
    {"check"},
    {"step"},
    {"result"},
    {"copy"},
    {"cast", 1},
    {"bitcast", 1, anything, 0},
    {"select", 3},
    {"add", 2, numbers},
    {"sub", 2, numbers},
    {"mul", 2, numbers},
    {"div", 2, numbers, 8},
    {"rem", 2, numbers, 16},
    {"min", 2, numbers},
    {"max", 2, numbers},
    {"neg", 1, numbers},
    {"abs", 1, numbers},
    {"eq", 2, numbers},
    {"ne", 2, numbers},
    {"lt", 2, numbers},
    {"le", 2, numbers},
    {"and", 2, bits},
    {"or", 2, bits},
    {"xor", 2, bits},
    {"shl", 2, integers},
    {"shr", 2, integers},
    {"random", 2, integers, 60},
    {"quick_div", 2, floats, 3},
    {"logaddexp", 2, floats, 30},
    {"sqrt", 1, floats, 6},
    {"fma", 3, floats},
    {"call", -1, floats},
});
static_assert(kOps.size() == static_cast<std::size_t>(Op::call) + 1);

double inverse_erf(double y) {
  if (!(std::abs(y) < 1) || y == 0) {
    return y == 0 ? y : y / (std::abs(y) == 1 ? 0.0 : std::nan(""));
  }
  // Newton's method, on the tail where that has the digits.
  const double a = std::abs(y);
  double x = a < 0.5 ? a : std::sqrt(-std::log(1 - a));
  for (int step = 0; step < 100; ++step) {
    x -= (a < 0.5 ? std::erf(x) - a : 1 - a - std::erfc(x)) * std::exp(x * x) / (2 * std::numbers::inv_sqrtpi);
  }
  return std::copysign(x, y);
}

double scaled_erfc(long double x) {
  const long double tail = 1 / (2 * x * x);
  return x < 100 ? std::exp(x * x) * std::erfc(x)
                 : std::numbers::inv_sqrtpi / x * (1 - tail * (1 - 3 * tail * (1 - 5 * tail)));
}

double bessel_i(int order, double x) {
  long double term = order == 0 ? 1 : x / 2;
  long double sum = term;
  for (int k = 1; k < 2000; ++k) {
    sum += term *= x * x / 4 / k / (k + order);
  }
  return sum;
}

#define INGOT_UNARY(name, ...) {#name, 1, [](double x, double) { return ::name(x); }, __VA_ARGS__}
#define INGOT_BINARY(name, ...) {#name, 2, [](double x, double y) { return ::name(x, y); }, __VA_ARGS__}

constexpr auto kFunctions = std::to_array<Function>({
    INGOT_UNARY(floor, 1, true),
    INGOT_UNARY(ceil, 1, true),
    INGOT_UNARY(trunc, 1, true),
    INGOT_UNARY(rint, 1, true),
    INGOT_UNARY(exp, 6),
    INGOT_UNARY(exp2, 4),
    INGOT_UNARY(expm1),
    INGOT_UNARY(log),
    INGOT_UNARY(log2),
    INGOT_UNARY(log10),
    INGOT_UNARY(log1p),
    INGOT_UNARY(sin, 30),
    INGOT_UNARY(cos, 30),
    INGOT_UNARY(tan, 30),
    INGOT_UNARY(asin),
    INGOT_UNARY(acos),
    INGOT_UNARY(atan),
    INGOT_UNARY(sinh),
    INGOT_UNARY(cosh),
    INGOT_UNARY(tanh),
    INGOT_UNARY(asinh),
    INGOT_UNARY(acosh),
    INGOT_UNARY(atanh),
    INGOT_UNARY(erf),
    INGOT_UNARY(erfc, 30),
    INGOT_UNARY(lgamma, 60),
    INGOT_UNARY(j0, 60),
    INGOT_UNARY(j1, 60),
    INGOT_UNARY(y0, 60),
    INGOT_UNARY(y1, 60),
    INGOT_BINARY(pow, 40),
    INGOT_BINARY(atan2, 30),
    INGOT_BINARY(hypot),
    {"rsqrt", 1, [](double x, double) { return 1 / std::sqrt(x); }, 3},
    {"erfinv", 1, [](double x, double) { return inverse_erf(x); }, 30},
    {"erfcx", 1, [](double x, double) { return scaled_erfc(x); }, 30},
    {"cyl_bessel_i0", 1, [](double x, double) { return bessel_i(0, x); }, 40},
    {"cyl_bessel_i1", 1, [](double x, double) { return bessel_i(1, x); }, 40},
});

} // namespace

const OpInfo& info_of(Op op) { return kOps[static_cast<std::size_t>(op)]; }

std::optional<Op> op_named(std::string_view name) {
  const auto* found = std::ranges::find(kOps, name, &OpInfo::name);
  return found == kOps.end() ? std::nullopt : std::optional(static_cast<Op>(found - kOps.begin()));
}

const Function* function_named(std::string_view name) {
  const auto* found = std::ranges::find(kFunctions, name, &Function::name);
  return found == kFunctions.end() ? nullptr : found;
}

} // namespace ingot::compiler

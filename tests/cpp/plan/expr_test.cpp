#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "base/error.hpp"
#include "plan/print.hpp"

namespace ingot {
namespace {

constexpr std::int64_t kMin = INT64_MIN;
constexpr std::int64_t kMax = INT64_MAX;
using Maybe = std::optional<std::int64_t>;

/// A variant with the integer symbols a and b and the float symbol x.
struct Builder {
  Builder() { variant.symbols = {{.name = "a"}, {.name = "b"}, {.name = "x", .is_float = true}}; }
  template <class... Ids> ExprId op(ExprOp op, Ids... ids) { return variant.exprs.add(op, std::array{ids...}); }
  ExprId integer(std::int64_t value) { return variant.exprs.add_integer(value); }
  ExprId real(double value) { return variant.exprs.add_real(value); }

  [[nodiscard]] Values at(std::int64_t a_value, std::int64_t b_value, double x_value = 0) const {
    Values values(variant.exprs, 3);
    values.set_symbol(0, a_value);
    values.set_symbol(1, b_value);
    values.set_float_symbol(2, x_value);
    values.update();
    return values;
  }

  Variant variant;
  ExprId a = variant.exprs.add_symbol(0, false);
  ExprId b = variant.exprs.add_symbol(1, false);
  ExprId x = variant.exprs.add_symbol(2, true);
};

Maybe value_of(const Values& values, ExprId id) { return values.valid(id) ? Maybe(values.integer(id)) : std::nullopt; }

/// In 128 bits, where nothing overflows.
Maybe reference(ExprOp op, __int128 a, __int128 b) {
  const auto fit = [](__int128 value) { return value < kMin || value > kMax ? std::nullopt : Maybe(value); };
  const auto remainder = [&] { return (a % b + b) % b; };
  switch (op) {
  case ExprOp::add:
    return fit(a + b);
  case ExprOp::sub:
    return fit(a - b);
  case ExprOp::mul:
    return fit(a * b);
  case ExprOp::floordiv:
    return b == 0 ? std::nullopt : fit((a - remainder()) / b);
  case ExprOp::mod:
    return b == 0 ? std::nullopt : fit(remainder());
  case ExprOp::min:
    return fit(a < b ? a : b);
  case ExprOp::max:
    return fit(a < b ? b : a);
  case ExprOp::bit_xor:
    return fit(a ^ b);
  case ExprOp::le:
    return a <= b;
  default:
    return a != b;
  }
}

TEST(Expr, IntegerOpsMatchWideArithmetic) {
  std::vector<std::int64_t> numbers{kMin, kMin + 1, -64, -7, -2, -1, 0, 1, 2, 3, 7, 64, 1LL << 32, 1LL << 62, kMax};
  std::mt19937_64 random(1);
  for (int i = 0; i < 20; ++i) {
    numbers.push_back(static_cast<std::int64_t>(random()) >> (3 * i));
  }
  for (const ExprOp op : {ExprOp::add, ExprOp::sub, ExprOp::mul, ExprOp::floordiv, ExprOp::mod, ExprOp::min,
                          ExprOp::max, ExprOp::bit_xor, ExprOp::le, ExprOp::ne}) {
    Builder e;
    const ExprId result = e.op(op, e.a, e.b);
    for (const std::int64_t a : numbers) {
      for (const std::int64_t b : numbers) {
        ASSERT_EQ(value_of(e.at(a, b), result), reference(op, a, b)) << name_of(op) << ' ' << a << ' ' << b;
      }
    }
  }
}

TEST(Expr, PowersAndAbsoluteValuesKnowTheirLimits) {
  Builder e;
  const ExprId power = e.op(ExprOp::pow, e.a, e.b);
  const ExprId absolute = e.op(ExprOp::abs, e.a);
  EXPECT_EQ(value_of(e.at(2, 62), power), 1LL << 62);
  EXPECT_EQ(value_of(e.at(-2, 63), power), kMin);
  EXPECT_EQ(value_of(e.at(0, 0), power), 1);
  EXPECT_EQ(value_of(e.at(-1, kMax), power), -1);
  EXPECT_EQ(value_of(e.at(2, 63), power), std::nullopt);
  EXPECT_EQ(value_of(e.at(2, -1), power), std::nullopt);
  EXPECT_EQ(value_of(e.at(-5, 0), absolute), 5);
  EXPECT_EQ(value_of(e.at(kMin, 0), absolute), std::nullopt);
}

TEST(Expr, FloatsBehaveAsInPython) {
  Builder e;
  const ExprId round = e.op(ExprOp::round, e.x);
  const ExprId ratio = e.op(ExprOp::truediv, e.a, e.b);
  const ExprId quotient = e.op(ExprOp::floordiv, e.a, e.x);
  const ExprId remainder = e.op(ExprOp::mod, e.a, e.x);
  const ExprId mixed = e.op(ExprOp::select, e.b, e.a, e.x);
  const ExprId bits = e.op(ExprOp::ceil, e.op(ExprOp::log2, e.a));
  EXPECT_EQ(value_of(e.at(0, 0, 2.5), round), 2);
  EXPECT_EQ(value_of(e.at(0, 0, -3.5), round), -4);
  EXPECT_EQ(value_of(e.at(0, 0, 0x1p63), round), std::nullopt);
  EXPECT_EQ(value_of(e.at(0, 0, NAN), round), std::nullopt);
  EXPECT_EQ(e.at(1, 4).real(ratio), 0.25);
  EXPECT_FALSE(e.at(1, 0).valid(ratio));
  EXPECT_EQ(e.at(1, 0, 0.1).real(quotient), 9.0);
  EXPECT_EQ(e.at(-7, 0, 2.0).real(quotient), -4.0);
  EXPECT_EQ(e.at(7, 0, -2.5).real(remainder), -0.5);
  EXPECT_EQ(e.at(3, 1, 0.5).real(mixed), 3.0);
  EXPECT_EQ(e.at(3, 0, 0.5).real(mixed), 0.5);
  EXPECT_EQ(value_of(e.at(1025, 0), bits), 11);
}

TEST(Expr, AnInvalidValueMattersOnlyWhereItDecides) {
  Builder e;
  const ExprId ratio = e.op(ExprOp::floordiv, e.a, e.b);
  const ExprId guarded = e.op(ExprOp::select, e.b, ratio, e.integer(-1));
  const ExprId both = e.op(ExprOp::logical_and, ratio, e.a);
  const ExprId either = e.op(ExprOp::logical_or, ratio, e.a);
  const ExprId sum = e.op(ExprOp::add, ratio, e.a);
  EXPECT_EQ(value_of(e.at(6, 0), guarded), -1);
  EXPECT_EQ(value_of(e.at(6, 2), guarded), 3);
  EXPECT_EQ(value_of(e.at(0, 0), both), 0);
  EXPECT_EQ(value_of(e.at(6, 0), both), std::nullopt);
  EXPECT_EQ(value_of(e.at(6, 0), either), 1);
  EXPECT_EQ(value_of(e.at(0, 0), either), std::nullopt);
  try {
    FAIL() << e.at(6, 0).integer(sum);
  } catch (const Error& error) {
    EXPECT_EQ(error.fault(), Fault::input);
    EXPECT_NE(std::string(error.what()).find("floordiv(6, 0)"), std::string::npos) << error.what();
  }
}

TEST(Expr, UpdatesFollowEachOfManySymbols) {
  constexpr std::uint32_t kSymbols = 100;
  Exprs exprs;
  ExprId sum = exprs.add_integer(0);
  for (std::uint32_t i = 0; i < kSymbols; ++i) {
    sum = exprs.add(ExprOp::add, std::array{sum, exprs.add_symbol(i, false)});
  }
  Values values(exprs, kSymbols);
  for (std::uint32_t i = 0; i < kSymbols; ++i) {
    EXPECT_FALSE(values.valid(sum));
    values.set_symbol(i, 0);
    values.update();
  }
  for (std::uint32_t i = 0; i < kSymbols; ++i) {
    values.set_symbol(i, 1);
    EXPECT_EQ(values.update(), symbol_bit(i));
    EXPECT_EQ(values.integer(sum), i + 1);
  }
  values.set_symbol(7, 1);
  EXPECT_EQ(values.update(), 0U);
  values.clear_symbol(80);
  values.update();
  EXPECT_FALSE(values.valid(sum));
}

TEST(Print, BracketsAsPythonNeeds) {
  Builder e;
  const auto text = [&](ExprId id) { return print_expr(e.variant, id); };
  const ExprId sum = e.op(ExprOp::add, e.a, e.integer(63));
  const ExprId less = e.op(ExprOp::lt, e.a, e.b);
  EXPECT_EQ(text(e.op(ExprOp::floordiv, sum, e.integer(64))), "(a + 63) // 64");
  EXPECT_EQ(text(e.op(ExprOp::sub, sum, sum)), "a + 63 - (a + 63)");
  EXPECT_EQ(text(e.op(ExprOp::eq, less, less)), "(a < b) == (a < b)");
  EXPECT_EQ(text(e.op(ExprOp::logical_not, e.op(ExprOp::logical_or, less, e.b))), "not (a < b or b)");
  EXPECT_EQ(text(e.op(ExprOp::mul, e.op(ExprOp::select, less, e.x, e.real(2)), e.b)), "(x if a < b else 2.0) * b");
  EXPECT_EQ(text(e.op(ExprOp::max, sum, e.op(ExprOp::to_float, e.b))), "max(a + 63, float(b))");
  EXPECT_EQ(print_range({.name = "n", .min = 1, .max = 8}), "1 <= n <= 8");
}

TEST(Print, CutsAnExpressionThatDoublesAtEachNode) {
  Builder e;
  ExprId id = e.a;
  for (int i = 0; i < 100'000; ++i) {
    id = e.op(ExprOp::add, id, id);
  }
  EXPECT_LT(print_expr(e.variant, id).size(), 500U);
}

} // namespace
} // namespace ingot

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/error.hpp"
#include "plan/expr.hpp"

namespace ingot {
namespace {

constexpr std::int64_t kLowest = std::numeric_limits<std::int64_t>::min();

template <class Number> struct Division {
  Number quotient;
  Number remainder;
};

/// Rounds towards minus infinity. The caller has ruled out a zero divisor and overflow.
Division<std::int64_t> divide(std::int64_t a, std::int64_t b) {
  // Block sizes are powers of two, and a division costs as much as a dozen other nodes.
  if (b > 0 && (b & (b - 1)) == 0) {
    return {a >> std::countr_zero(static_cast<std::uint64_t>(b)), a & (b - 1)};
  }
  const std::int64_t remainder = a % b;
  const bool adjust = remainder != 0 && (remainder < 0) != (b < 0);
  return {a / b - (adjust ? 1 : 0), remainder + (adjust ? b : 0)};
}

// Going through the exact remainder keeps 1 // 0.1 at 9, where floor(1 / 0.1) is 10.
Division<double> divide(double a, double b) {
  const double remainder = std::fmod(a, b);
  const double quotient = std::nearbyint((a - remainder) / b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) {
    return {quotient - 1, remainder + b};
  }
  return {quotient == 0 ? std::copysign(0.0, a / b) : quotient, remainder == 0 ? std::copysign(0.0, b) : remainder};
}

std::optional<std::int64_t> power(std::int64_t base, std::int64_t exponent) {
  if (exponent < 0) {
    return std::nullopt;
  }
  std::int64_t result = 1;
  for (; exponent != 0; exponent >>= 1) {
    if (((exponent & 1) != 0 && __builtin_mul_overflow(result, base, &result)) ||
        (exponent > 1 && __builtin_mul_overflow(base, base, &base))) {
      return std::nullopt;
    }
  }
  return result;
}

/// The double nearest to the exact quotient. Converting each side first would round twice beyond 2^53.
double true_divide(std::int64_t a, std::int64_t b) {
  using Wide = __uint128_t;
  const auto magnitude = [](std::int64_t value) {
    return value < 0 ? 0 - static_cast<std::uint64_t>(value) : static_cast<std::uint64_t>(value);
  };
  // The quotient gets at least 63 bits, and its last one records whether there was a remainder.
  const int shift = 63 + std::countl_zero(magnitude(a));
  const Wide scaled = Wide{magnitude(a)} << shift;
  const Wide quotient = (scaled / magnitude(b)) | (scaled % magnitude(b) != 0 ? 1U : 0U);
  const double result = std::ldexp(static_cast<double>(quotient), -shift);
  return (a < 0) != (b < 0) ? -result : result;
}

/// Rounds in decimal, through text, so that 2.675 gives 2.67: its double lies below the tie.
std::optional<double> round_digits(double value, double digits) {
  constexpr double kMostDigits = 323; // more change no double
  if (std::isnan(digits) || digits < 0) {
    return std::nullopt;
  }
  if (std::isfinite(value) && digits <= kMostDigits) {
    std::array<char, 640> text{};
    const auto written =
        std::to_chars(text.begin(), text.end(), value, std::chars_format::fixed, static_cast<int>(digits));
    std::from_chars(text.data(), written.ptr, value);
  }
  return value;
}

bool is_comparison(ExprOp op) { return op >= ExprOp::eq && op <= ExprOp::le; }

// Every int64 and every double is a long double, so the two compare without rounding.
static_assert(std::numeric_limits<long double>::digits >= 64);

bool compare(ExprOp op, long double a, long double b) {
  if (op == ExprOp::eq || op == ExprOp::ne) {
    return (a == b) == (op == ExprOp::eq);
  }
  return op == ExprOp::lt ? a < b : a <= b;
}

std::optional<double> compute_real(ExprOp op, double a, double b) {
  switch (op) {
  case ExprOp::add:
    return a + b;
  case ExprOp::sub:
    return a - b;
  case ExprOp::mul:
    return a * b;
  case ExprOp::min:
    return std::min(a, b);
  case ExprOp::max:
    return std::max(a, b);
  case ExprOp::pow:
    return a == 0 && b < 0 ? std::nullopt : std::optional(std::pow(a, b));
  case ExprOp::floordiv:
    return b == 0 ? std::nullopt : std::optional(divide(a, b).quotient);
  case ExprOp::mod:
    return b == 0 ? std::nullopt : std::optional(divide(a, b).remainder);
  case ExprOp::truediv:
    return b == 0 ? std::nullopt : std::optional(a / b);
  case ExprOp::abs:
    return std::fabs(a);
  case ExprOp::floor:
    return std::floor(a);
  case ExprOp::ceil:
    return std::ceil(a);
  case ExprOp::trunc:
    return std::trunc(a);
  case ExprOp::round:
    return std::nearbyint(a);
  case ExprOp::sqrt:
    return std::sqrt(a);
  case ExprOp::log:
    return std::log(a);
  case ExprOp::log2:
    return std::log2(a);
  case ExprOp::exp:
    return std::exp(a);
  case ExprOp::sin:
    return std::sin(a);
  case ExprOp::cos:
    return std::cos(a);
  case ExprOp::tan:
    return std::tan(a);
  case ExprOp::tanh:
    return std::tanh(a);
  case ExprOp::log10:
    return std::log10(a);
  case ExprOp::log1p:
    return std::log1p(a);
  case ExprOp::expm1:
    return std::expm1(a);
  case ExprOp::asin:
    return std::asin(a);
  case ExprOp::acos:
    return std::acos(a);
  case ExprOp::atan:
    return std::atan(a);
  case ExprOp::sinh:
    return std::sinh(a);
  case ExprOp::cosh:
    return std::cosh(a);
  case ExprOp::erf:
    return std::erf(a);
  case ExprOp::atan2:
    return std::atan2(a, b);
  case ExprOp::copysign:
    return std::copysign(a, b);
  case ExprOp::round_digits:
    return round_digits(a, b);
  default:
    return a;
  }
}

} // namespace

// Nodes with a double for an operand or a result.
Values::Slot Values::compute_rare(const Expr& node) const {
  const auto [first, second, third] = node.operands;
  std::optional<double> result;
  if (node.op == ExprOp::select) {
    const ExprId side = slots_[first].bits != 0 ? second : third;
    if (valid(first) && valid(side)) {
      result = real(side);
    }
  } else if (!valid(first) || !valid(second)) {
    return {};
  } else if (is_comparison(node.op)) {
    const auto exact = [&](ExprId id) { return is_float(id) ? real(id) : static_cast<long double>(integer(id)); };
    return {compare(node.op, exact(first), exact(second)), true};
  } else if (node.op == ExprOp::truediv && !node.float_operands && integer(second) != 0) {
    result = true_divide(integer(first), integer(second));
  } else {
    result = compute_real(node.op, real(first), real(second));
  }
  if (!result) {
    return {};
  }
  if (node.is_float) {
    return {std::bit_cast<std::int64_t>(*result), true};
  }
  return *result >= -0x1p63 && *result < 0x1p63 ? Slot{static_cast<std::int64_t>(*result), true} : Slot{};
}

[[gnu::always_inline]] inline Values::Slot Values::compute(const Expr& node) const {
  if (node.op == ExprOp::symbol) {
    return symbols_[static_cast<std::size_t>(node.literal)];
  }
  if (node.is_float || node.float_operands) [[unlikely]] {
    return compute_rare(node);
  }
  // Field by field: loading a whole slot just after its flag was stored stalls the processor.
  const std::int64_t a = slots_[node.operands[0]].bits;
  const std::int64_t b = slots_[node.operands[1]].bits;
  const bool a_valid = slots_[node.operands[0]].valid;
  const bool b_valid = slots_[node.operands[1]].valid;
  const bool valid = a_valid && b_valid;
  std::int64_t result = 0;
  bool overflow = false;
  switch (node.op) {
  case ExprOp::add:
    overflow = __builtin_add_overflow(a, b, &result);
    break;
  case ExprOp::sub:
    overflow = __builtin_sub_overflow(a, b, &result);
    break;
  case ExprOp::mul:
    overflow = __builtin_mul_overflow(a, b, &result);
    break;
  case ExprOp::min:
    return {std::min(a, b), valid};
  case ExprOp::max:
    return {std::max(a, b), valid};
  case ExprOp::pow: {
    const std::optional<std::int64_t> raised = power(a, b);
    return {raised.value_or(0), valid && raised.has_value()};
  }
  case ExprOp::floordiv:
    return b == 0 || (a == kLowest && b == -1) ? Slot{} : Slot{divide(a, b).quotient, valid};
  case ExprOp::mod:
    return b == 0 ? Slot{} : Slot{b == -1 ? 0 : divide(a, b).remainder, valid};
  case ExprOp::bit_and:
    return {a & b, valid};
  case ExprOp::bit_or:
    return {a | b, valid};
  case ExprOp::bit_xor:
    return {a ^ b, valid};
  case ExprOp::eq:
    return {a == b, valid};
  case ExprOp::ne:
    return {a != b, valid};
  case ExprOp::lt:
    return {a < b, valid};
  case ExprOp::le:
    return {a <= b, valid};
  case ExprOp::logical_and:
    return (a_valid && a == 0) || (b_valid && b == 0) ? Slot{0, true} : Slot{1, valid};
  case ExprOp::logical_or:
    return (a_valid && a != 0) || (b_valid && b != 0) ? Slot{1, true} : Slot{0, valid};
  case ExprOp::logical_not:
    return {a == 0, valid};
  case ExprOp::select:
    return a_valid ? slots_[node.operands[a != 0 ? 1 : 2]] : Slot{};
  case ExprOp::abs:
    return a == kLowest ? Slot{} : Slot{a < 0 ? -a : a, valid};
  default: // rounding an integer
    return {a, valid};
  }
  return {result, valid && !overflow};
}

Values::Values(const Exprs& exprs, std::size_t symbol_count)
    : exprs_(&exprs), slots_(exprs.size()), symbols_(symbol_count) {
  for (ExprId id = 0; id < exprs.size(); ++id) {
    const Expr& node = exprs[id];
    const bool literal = node.op == ExprOp::integer || node.op == ExprOp::real;
    slots_[id] = literal ? Slot{node.literal, true} : compute(node);
    if (node.symbols != 0) {
      varying_.push_back(id);
    }
  }
}

std::uint64_t Values::recompute() {
  const std::uint64_t changed = changed_;
  changed_ = 0;
  const Expr* nodes = exprs_->nodes().data();
  for (const ExprId id : varying_) {
    if ((nodes[id].symbols & changed) != 0) {
      const Slot slot = compute(nodes[id]);
      slots_[id].bits = slot.bits;
      slots_[id].valid = slot.valid;
    }
  }
  return changed;
}

void Values::fail_invalid(ExprId id) const {
  // Follows invalid operands down to the node that went wrong.
  const Expr* node = &(*exprs_)[id];
  while (arity_of(node->op) != 0) {
    std::span<const ExprId> operands = node->operands;
    if (node->op == ExprOp::select && valid(operands[0])) {
      operands = operands.subspan(holds(operands[0]) ? 1 : 2, 1);
    }
    const auto cause = std::ranges::find_if(operands, [&](ExprId operand) { return !valid(operand); });
    if (cause == operands.end()) {
      const auto show = [&](ExprId e) { return is_float(e) ? concat(real(e)) : concat(integer(e)); };
      fail(Fault::input, "a size or scalar has no value for these inputs: ", name_of(node->op), "(", show(operands[0]),
           arity_of(node->op) == 2 ? ", " + show(operands[1]) : "", ") overflows or divides by zero");
    }
    node = &(*exprs_)[*cause];
  }
  fail(Fault::input, "a size or scalar depends on symbol ", node->literal, ", which has no value yet");
}

} // namespace ingot

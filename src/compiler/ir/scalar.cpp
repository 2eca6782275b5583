#include "compiler/ir/scalar.hpp"

#include <bit>
#include <charconv>
#include <cmath>

#include "device/small_float.hpp"

namespace ingot::compiler {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

device::SmallFloat format_of(DType dtype) {
  if (size_of(dtype) == 2) {
    return dtype == DType::float16 ? device::kFloat16 : device::kBFloat16;
  }
  return dtype == DType::float8_e5m2 ? device::kFloat8E5M2 : device::kFloat8E4M3;
}

std::uint32_t nearest_finite(device::SmallFloat format, double value) {
  if (std::isnan(value)) {
    return format.sign() - 1;
  }
  std::uint32_t code = 0;
  for (; std::isfinite(decode(format, code + 1)); ++code) {
    const double middle = (decode(format, code) + decode(format, code + 1)) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && code % 2 == 0)) {
      break;
    }
  }
  return code | (std::signbit(value) ? format.sign() : 0);
}

/// Philox 4x32 with ten rounds, of which the first two words are kept.
std::uint64_t philox(std::uint64_t key, std::uint64_t counter) {
  const auto low = [](std::uint64_t x) { return static_cast<std::uint32_t>(x); };
  std::array<std::uint32_t, 4> c{low(counter), low(counter >> 32U), 0, 0};
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t a = std::uint64_t{0xD2511F53} * c[0];
    const std::uint64_t b = std::uint64_t{0xCD9E8D57} * c[2];
    c = {low(b >> 32U) ^ c[1] ^ (low(key) + round * 0x9E3779B9), low(b),
         low(a >> 32U) ^ c[3] ^ (low(key >> 32U) + round * 0xBB67AE85), low(a)};
  }
  return std::uint64_t{c[1]} << 32U | c[0];
}

Scalar cast(const Scalar& x, DType to) {
  if (is_floating(x.dtype)) {
    return Scalar::of_real(to, x.real());
  }
  if (x.dtype == DType::uint64 && is_floating(to)) {
    return Scalar::of_real(to, to == DType::float64 ? static_cast<double>(x.bits) : static_cast<float>(x.bits));
  }
  return Scalar::of_integer(to, x.integer());
}

template <class Number> bool compares(Op op, Number a, Number b) {
  return op == Op::eq ? a == b : op == Op::ne ? a != b : op == Op::lt ? a < b : a <= b;
}

/// Sums, products, quotients and roots of float32 round to the same from a double as from the exact value.
double on_floats(Op op, const Function* function, double a, double b) {
  switch (op) {
  case Op::add:
    return a + b;
  case Op::sub:
    return a - b;
  case Op::mul:
    return a * b;
  case Op::div:
  case Op::quick_div:
    return a / b;
  case Op::rem:
    return std::fmod(a, b);
  case Op::min:
    return a < b || std::isnan(a) ? a : b;
  case Op::max:
    return a > b || std::isnan(a) ? a : b;
  case Op::neg:
    return -a;
  case Op::abs:
    return std::abs(a);
  case Op::sqrt:
    return std::sqrt(a);
  case Op::logaddexp:
    return a == b && std::isinf(a) ? a : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
  default:
    return function->value(a, b);
  }
}

/// Division truncates. It means nothing for a divisor of 0, and a shift means nothing beyond the width.
std::uint64_t on_integers(Op op, const Scalar& x, const Scalar& y) {
  const __int128 a = is_signed_integer(x.dtype) ? __int128{x.integer()} : __int128{x.bits};
  const __int128 b = is_signed_integer(y.dtype) ? __int128{y.integer()} : __int128{y.bits};
  switch (op) {
  case Op::add:
    return x.bits + y.bits;
  case Op::sub:
    return x.bits - y.bits;
  case Op::mul:
    return x.bits * y.bits;
  case Op::div:
    return b == 0 ? a : a / b;
  case Op::rem:
    return b == 0 ? 0 : a % b;
  case Op::min:
    return std::min(a, b);
  case Op::max:
    return std::max(a, b);
  case Op::neg:
    return -a;
  case Op::abs:
    return a < 0 ? -a : a;
  case Op::bit_and:
    return x.bits & y.bits;
  case Op::bit_or:
    return x.bits | y.bits;
  case Op::bit_xor:
    return x.bits ^ y.bits;
  case Op::shl:
    return x.bits << (y.bits % 64);
  case Op::shr:
    return a >> (y.bits % 64);
  case Op::random:
    return philox(x.bits, y.bits);
  default:
    return compares(op, a, b) ? 1 : 0;
  }
}

} // namespace

Scalar Scalar::of_integer(DType dtype, std::int64_t value) {
  if (is_floating(dtype)) {
    return of_real(dtype, dtype == DType::float64 ? static_cast<double>(value) : static_cast<float>(value));
  }
  const std::uint64_t bits = static_cast<std::uint64_t>(value) & (~std::uint64_t{0} >> (64 - 8 * size_of(dtype)));
  return {dtype, dtype == DType::boolean ? (value != 0 ? 1 : 0) : bits};
}

Scalar Scalar::of_real(DType dtype, double value) {
  if (dtype == DType::boolean) {
    return {dtype, value != 0 ? 1U : 0U};
  }
  if (is_integral(dtype)) {
    // Out of range, no two devices agree.
    return of_integer(dtype, std::abs(value) < 0x1p64 ? static_cast<std::int64_t>(static_cast<__int128>(value)) : 0);
  }
  const auto single = static_cast<float>(value);
  if (size_of(dtype) >= 4) {
    return {dtype, size_of(dtype) == 8 ? std::bit_cast<std::uint64_t>(value) : std::bit_cast<std::uint32_t>(single)};
  }
  return {dtype, size_of(dtype) == 2 ? encode(format_of(dtype), single) : nearest_finite(format_of(dtype), single)};
}

std::int64_t Scalar::integer() const {
  const auto unused = is_signed_integer(dtype) ? 64 - 8 * size_of(dtype) : 0;
  return static_cast<std::int64_t>(bits << unused) >> unused;
}

double Scalar::real() const {
  if (!is_floating(dtype)) {
    return static_cast<double>(integer());
  }
  if (size_of(dtype) < 4) {
    return decode(format_of(dtype), static_cast<std::uint32_t>(bits));
  }
  return size_of(dtype) == 8 ? std::bit_cast<double>(bits) : std::bit_cast<float>(static_cast<std::uint32_t>(bits));
}

Scalar apply(Op op, const Function* function, DType result, std::span<const Scalar> operands) {
  const Scalar& x = operands.front();
  const Scalar& y = operands.back();
  if (op == Op::cast || op == Op::bitcast) {
    return op == Op::cast ? cast(x, result) : Scalar{result, x.bits};
  }
  if (op == Op::select) {
    return x.bits != 0 ? operands[1] : y;
  }
  if (op == Op::fma) {
    return Scalar::of_real(result, std::fma(x.real(), operands[1].real(), y.real()));
  }
  if (!is_floating(x.dtype)) {
    return Scalar::of_integer(result, static_cast<std::int64_t>(on_integers(op, x, y)));
  }
  return is_comparison(op) ? Scalar::of_integer(result, compares(op, x.real(), y.real()) ? 1 : 0)
                           : Scalar::of_real(result, on_floats(op, function, x.real(), y.real()));
}

Scalar identity_of(Op op, DType dtype) {
  if (op == Op::add || op == Op::mul) {
    return Scalar::of_integer(dtype, op == Op::mul ? 1 : 0);
  }
  if (is_floating(dtype)) {
    return Scalar::of_real(dtype, op == Op::min ? kInfinity : -kInfinity);
  }
  const std::uint64_t ones = Scalar::of_integer(dtype, -1).bits;
  const std::uint64_t most = is_signed_integer(dtype) ? ones >> 1U : ones;
  return {dtype, op == Op::min ? most : ones ^ most};
}

std::ostream& operator<<(std::ostream& out, const Scalar& scalar) {
  if (!is_floating(scalar.dtype)) {
    return is_signed_integer(scalar.dtype) ? out << scalar.integer() : out << scalar.bits;
  }
  std::array<char, 32> text{};
  const std::string_view shortest(text.data(), std::to_chars(text.begin(), text.end(), scalar.real()).ptr);
  return out << shortest << (shortest.find_first_of(".en") == std::string_view::npos ? ".0" : "");
}

} // namespace ingot::compiler

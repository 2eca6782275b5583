#include "compiler/codegen/addresses.hpp"

#include <numeric>

#include "base/error.hpp"
#include "compiler/ir/prove.hpp"
#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

// The last block's lanes count on past the end.
constexpr std::int64_t kNarrow = (std::int64_t{1} << 31) - 2 * kLongestSide;

/// The greatest power of two, up to 128, that divides each coefficient.
std::int64_t alignment_of(const Index& x) {
  std::int64_t alignment = 128;
  for (const Index::Term& term : x.terms()) {
    alignment = std::gcd(alignment, term.coefficient % 128);
  }
  return alignment;
}

bool is_negative(const Index& coefficient) { return coefficient.terms().front().coefficient < 0; }

} // namespace

void Addresses::must_fit(const Index& x) {
  for (const int sign : {1, -1}) {
    const Interval& range = x.interval();
    if (!parameters_.narrow_where || (sign > 0 ? range.high : -range.low) <= kNarrow) {
      continue;
    }
    const auto end = sign > 0 ? upper_bound(x) : lower_bound(x);
    const auto ordinary = [](const Index::Term& term) { return std::abs(term.coefficient / 2) < kNarrow; };
    if (!end || !std::ranges::all_of(end->terms(), ordinary) || is_non_negative(sign * *end - kNarrow - 1)) {
      parameters_.narrow_where.reset();
    } else if (!is_non_negative(kNarrow - sign * *end)) {
      place_in(*parameters_.narrow_where, kNarrow - sign * *end);
    }
  }
}

/// Triton sees what a number is a multiple of only if the kernel itself multiplies.
std::string Addresses::fixed_text(const Index& x) {
  must_fit(x);
  if (x.constant()) {
    return concat(*x.constant());
  }
  const std::int64_t alignment = alignment_of(x);
  const std::string name = concat('k', place_in(parameters_.sizes, *exact_div(x, alignment)));
  return alignment == 1 ? name : concat('(', name, " * ", alignment, ')');
}

std::string Addresses::atom_text(const Atom& atom) {
  if (atom.kind == Atom::Kind::variable) {
    must_fit(atom.left);
    return variable_(atom.id);
  }
  const std::string left = text(atom.left);
  if (atom.kind == Atom::Kind::minimum || atom.kind == Atom::Kind::maximum) {
    return concat(atom.kind == Atom::Kind::minimum ? "tl.minimum(" : "tl.maximum(", left, ", ", text(atom.right), ')');
  }
  const std::int64_t alignment = alignment_of(atom.right);
  const std::string divisor = fixed_text(maximum(*exact_div(atom.right, alignment), 1) * alignment);
  const bool quotient = atom.kind == Atom::Kind::quotient;
  if (!is_non_negative(atom.left)) {
    return concat(quotient ? "floor_div(" : "floor_mod(", left, ", ", divisor, ')');
  }
  const bool plain = left.find(' ') == std::string::npos;
  return concat('(', plain ? left : concat('(', left, ')'), quotient ? " // " : " % ", divisor, ')');
}

std::string Addresses::text(const Index& x) {
  must_fit(x);
  std::string sum;
  for (const auto& [coefficient, product] : parts_of(digits(x))) {
    const bool subtract = is_negative(coefficient);
    const Index size = subtract ? -coefficient : coefficient;
    std::string part = size != 1 || !product.varies() ? fixed_text(size) : "";
    for (const AtomRef& atom : product.terms().front().factors) {
      part = atom_text(*atom) + (part.empty() ? "" : " * ") + part;
    }
    sum += (subtract ? (sum.empty() ? "-" : " - ") : (sum.empty() ? "" : " + ")) + part;
  }
  return sum.empty() ? "0" : sum;
}

std::string Addresses::is_non_negative_text(const Index& x) {
  const Index fixed = fixed_part(x);
  const bool falls = is_negative(parts_of(digits(x)).front().coefficient);
  const std::string left = text(falls ? fixed - x : x - fixed);
  return concat(left, falls ? " < " : " >= ", text(falls ? fixed + 1 : -fixed));
}

std::string Addresses::integer_text(const Index& x) { return concat('n', place_in(parameters_.integers, x)); }

} // namespace ingot::compiler

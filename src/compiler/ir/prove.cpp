#include "compiler/ir/prove.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

using Kind = Atom::Kind;
using Term = Index::Term;

constexpr int kSteps = 200;

std::optional<Index> finite(long double end) {
  return std::abs(end) < 0x1p62L ? std::optional(Index(static_cast<std::int64_t>(end))) : std::nullopt;
}

/// Proves a polynomial of symbols non-negative, by putting a bound in place of its greatest atom, again and again.
class Prover {
public:
  bool holds(const Index& x) {
    if (x.interval().low >= 0 || x.interval().high < 0 || --steps_ < 0) {
      return x.interval().low >= 0;
    }
    AtomRef atom;
    for (const Term& term : x.terms()) {
      atom = !term.factors.empty() && (!atom || compare(term.factors[0], atom) > 0) ? term.factors[0] : atom;
    }
    std::vector<Term> with;
    for (const Term& term : x.terms()) {
      if (!term.factors.empty() && compare(term.factors[0], atom) == 0) {
        with.push_back({term.coefficient, {term.factors.begin() + 1, term.factors.end()}});
      }
    }
    const Index slope(std::move(with));
    const Index rest = x - slope * Index(atom);
    const auto at = [&](const Index& value) { return holds(slope * value + rest); };
    const bool chooses = atom->kind == Kind::minimum || atom->kind == Kind::maximum;
    if (chooses && at(atom->left) && at(atom->right)) {
      return true;
    }
    const bool rises = holds(slope);
    if (!rises && !holds(-slope)) {
      return false;
    }
    if (atom->kind == (rises ? Kind::maximum : Kind::minimum) && (at(atom->left) || at(atom->right))) {
      return true;
    }
    if (atom->kind == Kind::quotient && atom->right.interval().low >= 1) {
      // d * (n // d) lies in (n - d, n]. Among integers, x >= 0 wherever d * x > -d.
      const Index& d = atom->right;
      if (holds(slope * (rises ? atom->left - d + 1 : atom->left) + d * rest + d - 1)) {
        return true;
      }
    }
    const auto end = finite(rises ? atom->interval.low : atom->interval.high);
    return end && at(*end);
  }

private:
  int steps_ = kSteps;
};

std::optional<Index> bound(const Index& x, bool upper);

std::optional<Index> bound_of_atom(const Atom& atom, bool upper) {
  if (atom.kind == Kind::variable || atom.kind == Kind::remainder) {
    return upper ? (atom.kind == Kind::variable ? atom.left : atom.right) - 1 : Index();
  }
  const auto left = bound(atom.left, upper);
  const auto right = bound(atom.right, upper);
  if (!left || !right) {
    return finite(upper ? atom.interval.high : atom.interval.low);
  }
  // Here the divisor is at least 1, though its range may not say so.
  if (const auto whole = upper && atom.kind == Kind::quotient ? exact_div(*left + 1, *right) : std::nullopt) {
    return *whole - 1;
  }
  return simplified(atom.kind, *left, *right);
}

std::optional<Index> bound(const Index& x, bool upper) {
  if (!x.varies()) {
    return x;
  }
  Index sum;
  for (const auto& [coefficient, product] : parts_of(digits(x))) {
    const std::vector<AtomRef>& factors = product.terms().front().factors;
    const bool rises = factors.empty() || is_non_negative(coefficient);
    std::optional<Index> end = product;
    if (factors.size() == 1) {
      end = bound_of_atom(*factors.front(), upper == rises);
    } else if (!factors.empty()) {
      end = finite(upper == rises ? product.interval().high : product.interval().low);
    }
    if (!end || (!rises && !is_non_negative(-coefficient))) {
      return finite(upper ? x.interval().high : x.interval().low);
    }
    sum = sum + coefficient * *end;
  }
  return sum;
}

std::optional<Index> bound_unless_huge(const Index& x, bool upper) {
  try {
    return bound(x, upper);
  } catch (const std::overflow_error&) {
    return std::nullopt;
  }
}

} // namespace

bool is_non_negative(const Index& x) {
  if (x.interval().low >= 0 || x.interval().high < 0) {
    return x.interval().low >= 0;
  }
  try {
    const auto least = bound(x, false);
    return least && Prover().holds(*least);
  } catch (const std::overflow_error&) {
    return false;
  }
}

std::optional<Index> upper_bound(const Index& x) { return bound_unless_huge(x, true); }
std::optional<Index> lower_bound(const Index& x) { return bound_unless_huge(x, false); }

} // namespace ingot::compiler

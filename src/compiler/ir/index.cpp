#include "compiler/ir/index.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

using Kind = Atom::Kind;
using Term = Index::Term;

std::int64_t checked_sum(std::int64_t a, std::int64_t b) {
  return __builtin_add_overflow(a, b, &a) ? throw std::overflow_error("a size does not fit in 64 bits") : a;
}

std::int64_t checked_product(std::int64_t a, std::int64_t b) {
  return __builtin_mul_overflow(a, b, &a) ? throw std::overflow_error("a size does not fit in 64 bits") : a;
}

std::strong_ordering compare_factors(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) {
    return a.factors.size() <=> b.factors.size();
  }
  return std::lexicographical_compare_three_way(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                                                compare);
}

/// An end beyond the integers that are held exactly may have been rounded inwards.
Interval widened(Interval range) {
  constexpr long double kExact = 0x1p63L;
  const Interval all;
  return {range.low < -kExact ? all.low : std::min(range.low, kExact),
          range.high > kExact ? all.high : std::max(range.high, -kExact)};
}

Interval product(const Interval& a, const Interval& b) {
  const auto times = [](long double x, long double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [low, high] =
      std::minmax({times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return widened({low, high});
}

Interval interval_of(Kind kind, const Interval& a, const Interval& b) {
  if (kind == Kind::minimum) {
    return {std::min(a.low, b.low), std::min(a.high, b.high)};
  }
  if (kind == Kind::maximum) {
    return {std::max(a.low, b.low), std::max(a.high, b.high)};
  }
  const long double least = std::max(b.low, 1.0L);
  const long double most = std::max(b.high, 1.0L);
  if (kind == Kind::remainder) {
    return {0, most - 1};
  }
  return {std::floor(a.low / (a.low < 0 ? least : most)),
          a.high < 0 ? std::min(std::floor(a.high / most), -1.0L) : std::floor(a.high / least)};
}

std::int64_t apply(Kind kind, std::int64_t a, std::int64_t b) {
  if (kind == Kind::minimum || kind == Kind::maximum) {
    return kind == Kind::minimum ? std::min(a, b) : std::max(a, b);
  }
  b = std::max<std::int64_t>(b, 1);
  const std::int64_t below = a % b < 0 ? 1 : 0;
  return kind == Kind::quotient ? a / b - below : a % b + below * b;
}

Index finish(Atom atom) {
  atom.varies = atom.kind == Kind::variable || atom.left.varies() || atom.right.varies();
  for (const Index* side : {&atom.left, &atom.right}) {
    for (const Term& term : side->terms()) {
      for (const AtomRef& factor : term.factors) {
        atom.depth = std::max(atom.depth, factor->depth + 1);
      }
    }
  }
  atom.hash = mix(mix(mix(static_cast<std::uint64_t>(atom.kind), atom.id), atom.left.hash()), atom.right.hash());
  return Index(std::make_shared<const Atom>(std::move(atom)));
}

} // namespace

Index::Index(std::int64_t constant) : Index(constant == 0 ? Index() : Index(std::vector{Term{constant, {}}})) {}

Index::Index(AtomRef atom) : Index(std::vector{Term{1, {std::move(atom)}}}) {}

Index::Index(std::vector<Term> terms) {
  for (Term& term : terms) {
    std::ranges::sort(term.factors, [](const AtomRef& a, const AtomRef& b) { return compare(a, b) > 0; });
  }
  std::ranges::sort(terms, [](const Term& a, const Term& b) { return compare_factors(a, b) > 0; });
  Data data{.interval = {0, 0}};
  for (Term& term : terms) {
    if (!data.terms.empty() && compare_factors(data.terms.back(), term) == 0) {
      data.terms.back().coefficient = checked_sum(data.terms.back().coefficient, term.coefficient);
    } else {
      data.terms.push_back(std::move(term));
    }
  }
  std::erase_if(data.terms, [](const Term& term) { return term.coefficient == 0; });
  for (const Term& term : data.terms) {
    data.hash = mix(data.hash, term.coefficient);
    Interval range{static_cast<long double>(term.coefficient), static_cast<long double>(term.coefficient)};
    for (const AtomRef& factor : term.factors) {
      data.hash = mix(data.hash, factor->hash);
      data.varies |= factor->varies;
      range = product(range, factor->interval);
    }
    data.interval = widened({data.interval.low + range.low, data.interval.high + range.high});
  }
  if (!data.terms.empty()) {
    data_ = std::make_shared<const Data>(std::move(data));
  }
}

Index Index::symbol(int id, Interval range, std::int64_t hint) {
  return range.low == range.high ? Index(static_cast<std::int64_t>(range.low))
                                 : finish({.kind = Kind::symbol, .id = id, .interval = range, .hint = hint});
}

Index Index::variable(int id, const Index& extent) {
  const long double last = extent.interval().high - 1;
  return last <= 0 ? Index() : finish({.kind = Kind::variable, .id = id, .left = extent, .interval = {0, last}});
}

Index make_atom(Kind kind, const Index& left, const Index& right) {
  const Interval range = interval_of(kind, left.interval(), right.interval());
  if (range.low == range.high && std::abs(range.low) < 0x1p62L) {
    return static_cast<std::int64_t>(range.low);
  }
  return finish({.kind = kind, .left = left, .right = right, .interval = range});
}

std::optional<std::int64_t> Index::constant() const {
  if (!data_) {
    return 0;
  }
  return data_->terms.front().factors.empty() ? std::optional(data_->terms.front().coefficient) : std::nullopt;
}

const Interval& Index::interval() const {
  static constexpr Interval kZero{0, 0};
  return data_ ? data_->interval : kZero;
}

std::int64_t Index::hint() const {
  return evaluate([](const Atom& atom) { return atom.hint; });
}

std::int64_t Index::evaluate(const std::function<std::int64_t(const Atom&)>& value) const {
  // It wraps, as the device does: only the sum need fit.
  std::uint64_t sum = 0;
  for (const Term& term : terms()) {
    auto part = static_cast<std::uint64_t>(term.coefficient);
    for (const AtomRef& atom : term.factors) {
      const bool leaf = atom->kind == Kind::symbol || atom->kind == Kind::variable;
      part *= leaf ? value(*atom) : apply(atom->kind, atom->left.evaluate(value), atom->right.evaluate(value));
    }
    sum += part;
  }
  return static_cast<std::int64_t>(sum);
}

Index Index::replace(const std::function<Index(const AtomRef&)>& replacement) const {
  std::vector<Term> all;
  for (const Term& term : terms()) {
    Index part = term.coefficient;
    for (const AtomRef& atom : term.factors) {
      part = part * replacement(atom);
    }
    all.insert(all.end(), part.terms().begin(), part.terms().end());
  }
  return Index(std::move(all));
}

Index Index::substitute(std::span<const Index> values) const {
  if (!varies()) {
    return *this;
  }
  return replace([&](const AtomRef& atom) {
    if (!atom->varies) {
      return Index(atom);
    }
    return atom->kind == Kind::variable
               ? values[atom->id]
               : simplified(atom->kind, atom->left.substitute(values), atom->right.substitute(values));
  });
}

void Index::visit(const std::function<void(const AtomRef&)>& visitor) const {
  for (const Term& term : terms()) {
    for (const AtomRef& atom : term.factors) {
      if (atom->kind != Kind::variable) {
        atom->left.visit(visitor);
        atom->right.visit(visitor);
      }
      visitor(atom);
    }
  }
}

Index operator+(const Index& a, const Index& b) {
  if (!a.data_ || !b.data_) {
    return a.data_ ? a : b;
  }
  std::vector<Term> terms = a.data_->terms;
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return Index(std::move(terms));
}

Index operator-(const Index& a, const Index& b) {
  std::vector<Term> terms(a.terms().begin(), a.terms().end());
  for (const Term& term : b.terms()) {
    terms.push_back({checked_product(term.coefficient, -1), term.factors});
  }
  return Index(std::move(terms));
}

Index operator*(const Index& a, const Index& b) {
  if (a.constant() == 1 || b.constant() == 1) {
    return a.constant() == 1 ? b : a;
  }
  std::vector<Term> terms;
  for (const Term& left : a.terms()) {
    for (const Term& right : b.terms()) {
      Term& term = terms.emplace_back(Term{checked_product(left.coefficient, right.coefficient), left.factors});
      term.factors.insert(term.factors.end(), right.factors.begin(), right.factors.end());
    }
  }
  return Index(std::move(terms));
}

std::strong_ordering operator<=>(const Index& a, const Index& b) {
  if (a.data_ == b.data_) {
    return std::strong_ordering::equal;
  }
  const auto by_term = [](const Term& x, const Term& y) {
    const auto order = compare_factors(x, y);
    return order != 0 ? order : x.coefficient <=> y.coefficient;
  };
  return std::lexicographical_compare_three_way(a.terms().begin(), a.terms().end(), b.terms().begin(), b.terms().end(),
                                                by_term);
}

std::strong_ordering compare(const AtomRef& a, const AtomRef& b) {
  if (a == b) {
    return std::strong_ordering::equal;
  }
  const auto key = [](const Atom& atom) {
    return std::tie(atom.varies, atom.depth, atom.kind, atom.id, atom.hash, atom.left, atom.right);
  };
  return key(*a) <=> key(*b);
}

std::ostream& operator<<(std::ostream& out, const Index& index) {
  const Index shown = digits(index);
  for (const Term& term : shown.terms()) {
    const bool first = &term == shown.terms().data();
    out << (term.coefficient < 0 ? (first ? "-" : " - ") : (first ? "" : " + "));
    const auto size = term.coefficient < 0 ? 0 - static_cast<std::uint64_t>(term.coefficient) : term.coefficient;
    const char* times = "";
    if (size != 1 || term.factors.empty()) {
      out << size;
      times = "*";
    }
    for (const AtomRef& atom : term.factors) {
      static constexpr std::array kNames{"s", "i", "div", "mod", "min", "max"};
      out << std::exchange(times, "*") << kNames[static_cast<std::size_t>(atom->kind)];
      if (atom->kind == Kind::symbol || atom->kind == Kind::variable) {
        out << atom->id;
      } else {
        out << '(' << atom->left << ", " << atom->right << ')';
      }
    }
  }
  return shown.terms().empty() ? out << '0' : out;
}

} // namespace ingot::compiler

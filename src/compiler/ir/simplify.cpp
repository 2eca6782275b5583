#include "compiler/ir/simplify.hpp"

#include <algorithm>
#include <numeric>

#include "compiler/ir/prove.hpp"

namespace ingot::compiler {
namespace {

using Kind = Atom::Kind;
using Term = Index::Term;

bool greater(const AtomRef& a, const AtomRef& b) { return compare(a, b) > 0; }

std::optional<Term> divide_term(const Term& x, const Term& divisor) {
  if (divisor.coefficient == -1 && x.coefficient == std::numeric_limits<std::int64_t>::min()) {
    return std::nullopt;
  }
  if (x.coefficient % divisor.coefficient != 0 || !std::ranges::includes(x.factors, divisor.factors, greater)) {
    return std::nullopt;
  }
  Term quotient{x.coefficient / divisor.coefficient, {}};
  std::ranges::set_difference(x.factors, divisor.factors, std::back_inserter(quotient.factors), greater);
  return quotient;
}

/// Long division of polynomials, without the remainder.
Index rough_quotient(Index x, const Index& divisor) {
  std::vector<Term> quotient;
  while (!x.terms().empty() && !divisor.terms().empty()) {
    const Term lead = x.terms().front();
    if (const auto part = divide_term(lead, divisor.terms().front())) {
      quotient.push_back(*part);
      x = x - Index({*part}) * divisor;
    } else {
      x = x - Index({lead});
    }
  }
  return Index(std::move(quotient));
}

Index common_factor(const Index& a, const Index& b) {
  if (exact_div(b, a)) {
    return a;
  }
  Term common = b.terms().front();
  for (const Index* side : {&a, &b}) {
    for (const Term& term : side->terms()) {
      Term both{std::gcd(common.coefficient, term.coefficient), {}};
      std::ranges::set_intersection(common.factors, term.factors, std::back_inserter(both.factors), greater);
      common = both;
    }
  }
  return Index({common});
}

Index without_remainders(const Index& x) {
  return x.replace([](const AtomRef& atom) {
    return atom->kind == Kind::remainder ? floor_mod(atom->left, atom->right) : Index(atom);
  });
}

/// The sum of the parts with variables that the divisor goes into, each divided by it.
Index whole_parts(const Index& x, const Index& divisor) {
  Index sum;
  for (const Part& part : parts_of(x)) {
    if (const auto quotient = part.product.varies() ? exact_div(part.coefficient, divisor) : std::nullopt) {
      sum = sum + *quotient * part.product;
    }
  }
  return sum;
}

/// The quotient, where it is the same at every point.
std::optional<Index> fixed_quotient(const Index& x, const Index& divisor) {
  const Index fixed = fixed_part(x);
  const Index likely = make_atom(Kind::quotient, fixed.hint(), divisor.hint());
  const Index rough = rough_quotient(fixed, divisor);
  for (const Index& guess : {likely, rough, rough - 1}) {
    if (is_within(x - guess * divisor, divisor)) {
      return guess;
    }
  }
  return std::nullopt;
}

/// As much of the quotient as takes no division, and whether that is all of it.
std::pair<Index, bool> separate(const Index& x, const Index& divisor) {
  Index whole = without_remainders(whole_parts(digits(x), divisor));
  std::optional<Index> rest = fixed_quotient(x - whole * divisor, divisor);
  if (const Index more = whole_parts(x - whole * divisor, divisor); !rest && more != 0) {
    whole = whole + more;
    rest = fixed_quotient(x - whole * divisor, divisor);
  }
  return {whole + rest.value_or(0), rest.has_value()};
}

const Atom* lone_quotient(const Index& x) {
  const bool lone = x.terms().size() == 1 && x.terms()[0].coefficient == 1 && x.terms()[0].factors.size() == 1;
  return lone && x.terms()[0].factors[0]->kind == Kind::quotient ? x.terms()[0].factors[0].get() : nullptr;
}

Index divide(const Index& x, const Index& divisor) {
  auto [whole, complete] = separate(x, divisor);
  if (complete) {
    return whole;
  }
  const Index fixed = fixed_part(x - whole * divisor);
  // Only a multiple that leaves no negative rest is taken out, since a kernel divides those more cheaply.
  const Index rough = rough_quotient(fixed, divisor);
  whole = is_non_negative(fixed - rough * divisor) ? whole + rough : whole;
  const Index rest = x - whole * divisor;
  // (g * a + b) // (g * d) is a // d where b is in [0, g).
  for (const Part& part : parts_of(digits(rest))) {
    const Index factor = common_factor(part.coefficient, divisor);
    if (factor != 1 && factor != divisor && is_non_negative(factor)) {
      if (const auto [inner, all] = separate(rest, factor); all) {
        return whole + floor_div(inner, *exact_div(divisor, factor));
      }
    }
  }
  const Index shift = rest.varies() ? fixed_part(rest) : Index();
  const Index moving = rest - shift;
  if (const Atom* inner = lone_quotient(moving)) {
    return whole + floor_div(inner->left + shift * inner->right, inner->right * divisor);
  }
  return whole + make_atom(Kind::quotient, rest, divisor);
}

Index extreme(Kind kind, const Index& a, const Index& b) {
  if (is_non_negative(b - a)) {
    return kind == Kind::minimum ? a : b;
  }
  if (is_non_negative(a - b)) {
    return kind == Kind::minimum ? b : a;
  }
  return make_atom(kind, std::min(a, b), std::max(a, b));
}

/// What multiplies `base` in `x`, judging by the greatest of its products.
std::optional<Index> multiplier(const Index& x, const Index& base) {
  const Part lead = parts_of(base).front();
  const std::vector<Part> parts = parts_of(x);
  const auto found = std::ranges::find(parts, lead.product, &Part::product);
  return found == parts.end() ? std::nullopt : exact_div(found->coefficient, lead.coefficient);
}

} // namespace

std::optional<Index> exact_div(const Index& x, const Index& divisor) {
  Index quotient = rough_quotient(x, divisor);
  return quotient * divisor == x ? std::optional(std::move(quotient)) : std::nullopt;
}

std::vector<Part> parts_of(const Index& x) {
  std::vector<Part> parts;
  for (const Term& term : x.terms()) {
    const auto fixed = std::ranges::find_if_not(term.factors, &Atom::varies);
    const Index product({Term{1, {term.factors.begin(), fixed}}});
    auto part = std::ranges::find(parts, product, &Part::product);
    if (part == parts.end()) {
      part = parts.insert(part, {0, product});
    }
    part->coefficient = part->coefficient + Index({Term{term.coefficient, {fixed, term.factors.end()}}});
  }
  std::ranges::sort(parts, std::ranges::greater(), &Part::product);
  return parts;
}

Index fixed_part(const Index& x) {
  std::vector<Term> terms;
  std::ranges::copy_if(x.terms(), std::back_inserter(terms),
                       [](const Term& term) { return term.factors.empty() || !term.factors.front()->varies; });
  return Index(std::move(terms));
}

Index digits(const Index& x) {
  std::vector<AtomRef> quotients;
  for (const Term& term : x.terms()) {
    const AtomRef atom = term.factors.empty() ? nullptr : term.factors.front();
    const auto same = [&](const AtomRef& other) { return compare(atom, other) == 0; };
    if (atom && atom->kind == Kind::quotient && atom->varies && std::ranges::none_of(quotients, same)) {
      quotients.push_back(atom);
    }
  }
  // From the least significant digit up. Each step is an identity, so the order decides only how well this works.
  const auto rank = [](const AtomRef& atom) {
    const auto lead = atom->right.terms();
    return std::pair(atom->right.hint(), lead.empty() ? 0 : lead.front().factors.size());
  };
  std::ranges::stable_sort(quotients, {}, rank);
  Index result = x;
  for (auto at = quotients.begin(); at != quotients.end(); ++at) {
    Index base = (*at)->left;
    Index radix = (*at)->right;
    for (const AtomRef& finer : std::span(quotients.begin(), at)) {
      if (auto ratio = finer->left == (*at)->left ? exact_div((*at)->right, finer->right) : std::nullopt) {
        base = Index(finer);
        radix = *ratio;
      }
    }
    if (const auto times = multiplier(result, base)) {
      result = result + *times * (make_atom(Kind::remainder, base, radix) + radix * Index(*at) - base);
    }
  }
  return result;
}

Index floor_div(const Index& x, const Index& divisor) {
  if (divisor.interval().high <= 1 || x == 0) {
    return x;
  }
  return x.constant() && divisor.constant() ? make_atom(Kind::quotient, x, divisor) : divide(x, divisor);
}

Index minimum(const Index& a, const Index& b) { return extreme(Kind::minimum, a, b); }
Index maximum(const Index& a, const Index& b) { return extreme(Kind::maximum, a, b); }

Index simplified(Kind kind, const Index& left, const Index& right) {
  if (kind == Kind::quotient || kind == Kind::remainder) {
    return kind == Kind::quotient ? floor_div(left, right) : floor_mod(left, right);
  }
  return extreme(kind, left, right);
}

} // namespace ingot::compiler

#include "schedule/polynomial.hpp"

#include <algorithm>
#include <iterator>

namespace ingot::schedule {
namespace {

constexpr std::size_t kMaxTerms = 32;
constexpr std::size_t kMaxDegree = 8;

bool never_negative(const Symbol& symbol) {
  return symbol.min.value_or(-1) >= 0 || (symbol.source == Symbol::Source::size && symbol.offset <= 0);
}

bool never_negative(const Expr& node, const std::vector<Polynomial>& earlier) {
  const auto operand = [&](std::size_t i) { return earlier[node.operands[i]].non_negative(); };
  switch (node.op) {
  case ExprOp::add:
  case ExprOp::mul:
  case ExprOp::min:
  case ExprOp::floordiv:
    return operand(0) && operand(1);
  case ExprOp::max:
    return operand(0) || operand(1);
  case ExprOp::pow:
    return operand(0);
  case ExprOp::mod:
    return operand(1);
  case ExprOp::select:
    return operand(1) && operand(2);
  default:
    return node.op == ExprOp::abs;
  }
}

std::optional<Polynomial> expand(const Expr& node, const std::vector<Polynomial>& earlier) {
  const Polynomial& left = earlier[node.operands[0]];
  const Polynomial& right = earlier[node.operands[1]];
  switch (node.op) {
  case ExprOp::add:
    return left + right;
  case ExprOp::sub:
    return left - right;
  case ExprOp::mul:
    return left * right;
  case ExprOp::floordiv:
    return left.quotient(right);
  default:
    return std::nullopt;
  }
}

} // namespace

Polynomial::Polynomial(std::int64_t constant) { add_term({}, constant); }

Polynomial Polynomial::unknown(std::uint32_t id, bool non_negative) {
  Polynomial result;
  result.add_term({(2 * std::uint64_t{id}) + (non_negative ? 0 : 1)}, 1);
  return result;
}

void Polynomial::add_term(const Monomial& monomial, std::int64_t coefficient) {
  std::int64_t& sum = terms_[monomial];
  lost_ |= __builtin_add_overflow(sum, coefficient, &sum) || monomial.size() > kMaxDegree;
  if (sum == 0) {
    terms_.erase(monomial);
  }
  lost_ |= terms_.size() > kMaxTerms;
  if (lost_) {
    terms_.clear();
  }
}

Polynomial operator+(Polynomial left, const Polynomial& right) {
  left.lost_ |= right.lost_;
  for (const auto& [monomial, coefficient] : right.terms_) {
    left.add_term(monomial, coefficient);
  }
  return left;
}

Polynomial operator-(const Polynomial& left, const Polynomial& right) { return left + (Polynomial(-1) * right); }

Polynomial operator*(const Polynomial& left, const Polynomial& right) {
  Polynomial product;
  product.lost_ = left.lost_ || right.lost_;
  for (const auto& [first, a] : left.terms_) {
    for (const auto& [second, b] : right.terms_) {
      Polynomial::Monomial monomial;
      std::ranges::merge(first, second, std::back_inserter(monomial));
      std::int64_t coefficient = 0;
      product.lost_ |= __builtin_mul_overflow(a, b, &coefficient);
      product.add_term(monomial, coefficient);
    }
  }
  return product;
}

bool Polynomial::non_negative() const {
  return !lost_ && std::ranges::all_of(terms_, [](const auto& term) {
    return term.second > 0 && std::ranges::none_of(term.first, [](std::uint64_t factor) { return factor % 2 == 1; });
  });
}

// Divides term by term, by one term of the divisor. It is only a guess: callers multiply back.
Polynomial Polynomial::rough_quotient(const Polynomial& divisor) const {
  Polynomial result;
  if (divisor.terms_.empty() || divisor.terms_.rbegin()->second < 0) {
    return result;
  }
  const auto& [factors, scale] = *divisor.terms_.rbegin();
  for (const auto& [monomial, coefficient] : terms_) {
    if (std::ranges::includes(monomial, factors)) {
      Monomial rest;
      std::ranges::set_difference(monomial, factors, std::back_inserter(rest));
      result.add_term(rest, (coefficient / scale) - (coefficient % scale < 0 ? 1 : 0));
    }
  }
  return result;
}

Polynomial Polynomial::reduced(const Polynomial& period) const { return *this - (rough_quotient(period) * period); }

std::optional<Polynomial> Polynomial::quotient(const Polynomial& divisor) const {
  Polynomial guess = rough_quotient(divisor);
  const Polynomial remainder = *this - (guess * divisor);
  if (remainder.lost_ || !remainder.terms_.empty()) {
    return std::nullopt;
  }
  return guess;
}

std::vector<Polynomial> to_polynomials(const Variant& variant) {
  std::vector<Polynomial> result;
  result.reserve(variant.exprs.size());
  for (const Expr& node : variant.exprs.nodes()) {
    const auto id = static_cast<std::uint32_t>(variant.symbols.size() + result.size());
    if (node.is_float || node.float_operands) {
      result.push_back(Polynomial::unknown(id, false));
    } else if (node.op == ExprOp::integer) {
      result.emplace_back(node.literal);
    } else if (node.op == ExprOp::symbol) {
      const auto symbol = static_cast<std::uint32_t>(node.literal);
      result.push_back(Polynomial::unknown(symbol, never_negative(variant.symbols[symbol])));
    } else if (auto expanded = expand(node, result); expanded && !expanded->lost()) {
      result.push_back(std::move(*expanded));
    } else {
      result.push_back(Polynomial::unknown(id, never_negative(node, result)));
    }
  }
  return result;
}

} // namespace ingot::schedule

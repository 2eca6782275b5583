#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "plan/plan.hpp"

namespace ingot::schedule {

/// A polynomial with integer coefficients over unknown integers, for proofs that hold at every size. One that
/// overflows or grows too long is lost, and nothing can be proved of it.
class Polynomial {
public:
  Polynomial() = default;
  explicit Polynomial(std::int64_t constant);
  static Polynomial unknown(std::uint32_t id, bool non_negative);

  friend Polynomial operator+(Polynomial left, const Polynomial& right);
  friend Polynomial operator-(const Polynomial& left, const Polynomial& right);
  friend Polynomial operator*(const Polynomial& left, const Polynomial& right);

  [[nodiscard]] bool lost() const { return lost_; }

  // Each of these two is true only when it holds for all values of the unknowns; false says nothing.
  [[nodiscard]] bool non_negative() const;
  [[nodiscard]] bool multiple_of(const Polynomial& divisor) const { return quotient(divisor).has_value(); }

  /// The quotient, where one is found that leaves no remainder.
  [[nodiscard]] std::optional<Polynomial> quotient(const Polynomial& divisor) const;
  /// This, less some multiple of `period`: the least that is not negative when both are constants.
  [[nodiscard]] Polynomial reduced(const Polynomial& period) const;

private:
  /// Sorted unknowns, each as 2 * id, plus 1 when it may be negative.
  using Monomial = std::vector<std::uint64_t>;

  void add_term(const Monomial& monomial, std::int64_t coefficient);
  [[nodiscard]] Polynomial rough_quotient(const Polynomial& divisor) const;

  std::map<Monomial, std::int64_t> terms_;
  bool lost_ = false;
};

/// Each of a variant's expressions as a polynomial. What is not one, such as `n // 64`, becomes an unknown.
std::vector<Polynomial> to_polynomials(const Variant& variant);

} // namespace ingot::schedule

#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <ostream>
#include <span>
#include <vector>

namespace ingot::compiler {

/// Both ends are included, and either may be infinite. A long double holds every 64-bit integer.
struct Interval {
  long double low = -std::numeric_limits<long double>::infinity();
  long double high = std::numeric_limits<long double>::infinity();
};

struct Atom;
using AtomRef = std::shared_ptr<const Atom>;

/// An integer expression for a size, a coordinate or an address: a polynomial over atoms, in one canonical form.
///
/// There is no remainder in that form. `x % d` is `x - d * (x // d)`, so that splitting an address into coordinates and
/// joining them again cancels by plain arithmetic. Arithmetic that overflows a coefficient throws std::overflow_error.
class Index {
public:
  struct Term {
    std::int64_t coefficient = 1;
    std::vector<AtomRef> factors; ///< greatest first
  };

  Index() = default;
  Index(std::int64_t constant);
  explicit Index(std::vector<Term> terms);
  explicit Index(AtomRef atom);

  /// A number that is fixed during a call. `hint` is a typical value, which only heuristics may use.
  static Index symbol(int id, Interval range, std::int64_t hint);
  /// A coordinate in [0, extent). An expression that has one is only ever evaluated where the extent is not 0.
  static Index variable(int id, const Index& extent);

  /// Greatest first, by degree and then by factors.
  [[nodiscard]] std::span<const Term> terms() const { return data_ ? data_->terms : std::span<const Term>(); }
  [[nodiscard]] std::optional<std::int64_t> constant() const;
  /// Whether it has a variable.
  [[nodiscard]] bool varies() const { return data_ && data_->varies; }
  [[nodiscard]] std::uint64_t hash() const { return data_ ? data_->hash : 0; }
  [[nodiscard]] const Interval& interval() const;
  /// The value at the symbols' hints, with each variable at 0.
  [[nodiscard]] std::int64_t hint() const;

  /// `value` gives each symbol and variable.
  [[nodiscard]] std::int64_t evaluate(const std::function<std::int64_t(const Atom&)>& value) const;
  /// With variable k replaced by `values[k]`, and simplified again.
  [[nodiscard]] Index substitute(std::span<const Index> values) const;
  /// With each atom of the polynomial itself replaced.
  [[nodiscard]] Index replace(const std::function<Index(const AtomRef&)>& replacement) const;
  /// Every atom, inner ones first.
  void visit(const std::function<void(const AtomRef&)>& visitor) const;

  friend Index operator+(const Index& a, const Index& b);
  friend Index operator-(const Index& a, const Index& b);
  friend Index operator*(const Index& a, const Index& b);
  friend Index operator-(const Index& a) { return Index() - a; }
  friend bool operator==(const Index& a, const Index& b) { return a.hash() == b.hash() && (a <=> b) == 0; }
  /// By structure, and the same in every process.
  friend std::strong_ordering operator<=>(const Index& a, const Index& b);

private:
  struct Data {
    std::vector<Term> terms;
    std::uint64_t hash = 0;
    Interval interval;
    bool varies = false;
  };
  std::shared_ptr<const Data> data_; ///< null for 0
};

struct Atom {
  /// Only `digits` makes a remainder.
  enum class Kind : std::uint8_t { symbol, variable, quotient, remainder, minimum, maximum };

  Kind kind = Kind::symbol;
  int id = 0;
  Index left; ///< a variable's extent
  Index right;
  Interval interval;
  std::int64_t hint = 0;
  bool varies = false;
  int depth = 0;
  std::uint64_t hash = 0;
};

/// Exactly this operation, not simplified.
Index make_atom(Atom::Kind kind, const Index& left, const Index& right);
/// Those with variables are the greatest, and an atom is greater than those inside it.
std::strong_ordering compare(const AtomRef& a, const AtomRef& b);

constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15U + 0x632be59bd9b4e019U;
  return hash ^ (hash >> 29U);
}

std::ostream& operator<<(std::ostream& out, const Index& index);

} // namespace ingot::compiler

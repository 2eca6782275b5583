#pragma once

// Index arithmetic that uses the ranges of symbols and variables. Each rule holds over the whole of those ranges.

#include <utility>

#include "compiler/ir/index.hpp"

namespace ingot::compiler {

/// Division floors. The divisor has no variable, and the result means nothing unless it is at least 1.
Index floor_div(const Index& x, const Index& divisor);
inline Index floor_mod(const Index& x, const Index& divisor) { return x - divisor * floor_div(x, divisor); }
inline Index ceil_div(const Index& x, const Index& divisor) { return floor_div(x + divisor - 1, divisor); }
Index minimum(const Index& a, const Index& b);
Index maximum(const Index& a, const Index& b);
Index simplified(Atom::Kind kind, const Index& left, const Index& right);

/// The quotient of two polynomials, where it leaves no remainder.
std::optional<Index> exact_div(const Index& x, const Index& divisor);

/// `x` as a sum of `coefficient * product`, where only the products have variables. One product may be 1.
struct Part {
  Index coefficient;
  Index product;
};
std::vector<Part> parts_of(const Index& x);
/// The terms of `x` that have no variable.
Index fixed_part(const Index& x);

/// The same number, written with remainders wherever `x` has both an expression and a quotient of it.
Index digits(const Index& x);

} // namespace ingot::compiler

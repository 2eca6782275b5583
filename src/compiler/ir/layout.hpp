#pragma once

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// The order in which a node is best stored: that of the operand which has the most to read, as in eager.
Order natural_order(const Program& program, const Node& node);

/// Where in its holder's memory an element of this value lies, given the value's variables.
Index address_of(const Program& program, Value value);

struct Strided {
  Index offset;
  std::vector<Index> strides; ///< 0 for an axis of size 1
};
/// The same, if it is linear in the variables.
std::optional<Strided> strided(const Program& program, Value value);

/// Whether the value fills its holder's memory, in this order.
bool fills_holder(const Program& program, Value value, const Order& order);

/// Whether an expression has this variable.
bool mentions(const Index& x, int variable);
/// How many divisions, minima and maxima of variables a point has, repeats included. Composing maps multiplies them.
int operations_in(const Point& point);

} // namespace ingot::compiler

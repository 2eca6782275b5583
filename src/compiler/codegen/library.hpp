#pragma once

#include "compiler/codegen/effects.hpp"

namespace ingot::compiler {

/// The address as an offset and strides, if it is linear in these first variables and has no other.
std::optional<Strided> linear(const Index& address, std::size_t variables);

/// The beginning of an epilogue that a vendor library can do too: `relu(alpha * product + bias + beta * added)`,
/// rounded to the operands' dtype, where eager rounds as well.
struct LibraryTerms {
  TermId sum;
  TermId rounded;
  std::optional<TermId> bias;  ///< a load that follows only the column
  std::optional<TermId> added; ///< a load of a row-major matrix
  double alpha = 1;
  double beta = 0;
  bool relu = false;
};

/// The longest one, for the group of this heavy op, given all the terms that its stores need.
std::optional<LibraryTerms> library_terms(const Program& program, const Node& node, const Body& body,
                                          const Effects& effects, const std::set<TermId>& needed);

/// For each of a matmul's sums, the term that first rounds it to 16 bits, after work that loads no tile. Empty unless
/// each has one, through which all its uses go.
std::vector<TermId> first_roundings(const Body& body, const Effects& effects, const std::set<TermId>& needed);

} // namespace ingot::compiler

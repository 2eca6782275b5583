#pragma once

#include <span>
#include <string>

#include "compiler/ir/body.hpp"

namespace ingot::compiler {

std::string type_text(DType dtype);
std::string constant_text(const Scalar& value);
/// For Term::Kind::compute, given the names of its operands and the dtype of the last.
std::string operator_text(const Term& term, DType operand, std::span<const std::string> names);
/// The function of the prelude that a reduction or a scan combines with.
std::string combiner_text(Op op);
/// A Python string that says just this, whatever it holds.
std::string string_text(std::string_view text);

} // namespace ingot::compiler

#pragma once

#include <nanobind/nanobind.h>

#include <span>

#include "plan/plan.hpp"

namespace ingot::python {

/// Builds a plan's `exprs` from their Python form, such as `[("symbol", 0), ("abs", 0)]`.
Exprs read_exprs(const nanobind::list& nodes, std::span<const Symbol> symbols);

/// An index into `exprs`. Throws Fault::argument for one past the end.
ExprId read_expr_id(nanobind::handle index, const Exprs& exprs);

} // namespace ingot::python

#pragma once

#include <span>

#include "schedule/dag.hpp"
#include "schedule/polynomial.hpp"

namespace ingot::schedule {

/// Orders every two steps of which one writes bytes that the other may touch, at any size. Different buffers never
/// overlap here: the edges that sharing memory adds come with a layout. `exprs` comes from to_polynomials().
Dag derive_edges(std::span<const Step* const> steps, std::span<const Polynomial> exprs);

} // namespace ingot::schedule

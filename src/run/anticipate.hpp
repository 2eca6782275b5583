#pragma once

#include "run/context.hpp"

namespace ingot::run {

/// Builds the graphs of the size classes that are likeliest around a call which has just run, so that no later call of
/// those sizes has to. Only the segments ahead of a variant's first read, branch or loop get them.
void anticipate(Environment& environment, const ContextPool::Lease& context, std::span<const Program> variants,
                std::span<const ingot_value> inputs, const Call& call);

} // namespace ingot::run

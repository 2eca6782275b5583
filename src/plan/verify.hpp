#pragma once

// The reader checks each field where it stands: indices of expressions, kernels, buffers and operands, types, argument
// counts, and that an operand's access allows its use. These check what ties the parts together, in time linear in the
// plan's size, and throw Fault::package. What depends on sizes, such as an offset lying inside its buffer, is left to
// the call.

#include <cstdint>
#include <vector>

#include "plan/plan.hpp"

namespace ingot {

enum class Role : std::uint8_t { entry, prepare };

/// Guarantees that:
/// - a symbol's source is an axis of a tensor input, or a scalar input of its own type;
/// - each buffer is a distinct tensor input, tensor output or weight, or a temporary;
/// - an entry writes only the weights that are state, and `prepare` only those that are derived;
/// - `prepare` has no inputs, outputs or collectives;
/// - verify_read_order() holds.
void verify_variant(const Variant& variant, const Manifest& manifest, Role role);

/// Guarantees that one step at most reads each symbol, and that every expression is used only where its symbols have
/// values. That covers the size of a temporary or an output at each step that touches it.
void verify_read_order(const Variant& variant);

/// For each symbol of a verified variant, whether its value is used in several places.
std::vector<bool> shared_symbols(const Variant& variant);

/// Guarantees that `prepare` writes each derived weight that a variant uses.
void verify_derived_weights(const Plan& plan, const Manifest& manifest);

} // namespace ingot

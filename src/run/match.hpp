#pragma once

#include <ingot/ingot.h>

#include <span>
#include <string>

#include "run/bindings.hpp"

namespace ingot::run {

/// Why a variant does not fit, and how many checks it passed first.
struct Mismatch {
  std::string reason;
  std::size_t progress = 0;
};

/// Checks a call's inputs, one for each of the variant's, and sets the symbols that they give. Allocates nothing,
/// unless they do not fit and `mismatch` asks why. Without a state's `phase`, a guard that uses a count is taken to
/// hold.
bool match(const Program& program, device::Id device, std::span<const ingot_value> inputs, Bindings& bindings,
           Mismatch* mismatch, const PhaseValues* phase = nullptr);

/// What a call that matches leaves in its state. Throws Fault::input when a count overflows.
PhaseValues phase_after(const StatePhase& phase, const Values& values);

/// For inputs that match: whether one of them must be copied into the strides that the steps assume.
bool needs_copy(const Program& program, std::span<const ingot_value> inputs, const Values& values);

/// Whether a symbol's value, or the bits of a float symbol's, lies in its range.
bool in_range(const Symbol& symbol, std::int64_t bits);

/// Such as " (with batch = 3, n = 8)", for the symbols that an expression uses; empty when it has none.
std::string print_symbols(const Variant& variant, const Values& values, ExprId id);

} // namespace ingot::run

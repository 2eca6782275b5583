#pragma once

#include <ingot/ingot.hpp>

namespace ingot::cli {

/// Lets one process time a package that has collectives: each becomes local copies of the same sizes. The model's
/// results then mean nothing, and a note on the standard error says so.
void stand_in_for_peers(const Model& model);

} // namespace ingot::cli

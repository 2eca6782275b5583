#pragma once

// While an export replaces a package and its weights file, the weights of each package wait under a name of their own.
// An export that is killed may leave them there. python/ingot/pipeline/publish.py is the other side.

#include <string>

#include "package/safetensors.hpp"

namespace ingot {

/// Where this package's weights wait when they are not at `weights`. It follows from the package's contents.
std::string waiting_weights(const SafetensorsFile& package, const std::string& weights);

/// `weights`, unless that is absent and the package's weights are waiting.
std::string locate_weights(const SafetensorsFile& package, const std::string& weights);

/// Throws Fault::package when another package has taken this one's path, so that weights opened since may be its.
void check_not_replaced(const SafetensorsFile& package);

} // namespace ingot

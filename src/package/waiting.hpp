#pragma once

// While an export replaces a weights file, the weights of each package that uses it wait under a name of their own.
// They stay there if the export is killed, or if it wrote other values. python/ingot/pipeline/publish.py is the other
// side. Each `package` has had its checksums read.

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

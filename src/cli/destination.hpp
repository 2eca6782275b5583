#pragma once

#include <string>
#include <string_view>

#include "cli/options.hpp"
#include "package/kind.hpp"

namespace ingot::cli {

/// Throws Fault::package unless `path` can be written, and is absent, empty, or an earlier result of this kind that the
/// command does not read. Call it before the slow work, and again just before writing.
void check_destination(std::string_view option, const std::string& path, FileKind kind, const Options& options);

} // namespace ingot::cli

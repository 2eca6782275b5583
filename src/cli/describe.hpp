#pragma once

#include <nlohmann/json.hpp>

#include "cli/options.hpp"

namespace ingot::cli {

using Description = nlohmann::ordered_json;

/// What `ingot inspect --json` prints, and what its text is made from. docs/cli.md lists the fields.
Description describe_package(const Options& options);

} // namespace ingot::cli

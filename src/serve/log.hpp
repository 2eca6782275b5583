#pragma once

#include <cstdint>
#include <string_view>

namespace ingot::serve {

/// Writes one line to standard error, with the time, and with control characters escaped. It never waits: where nobody
/// reads the log, the line is dropped and counted.
void log(std::string_view text) noexcept;

std::uint64_t dropped_log_lines();

} // namespace ingot::serve

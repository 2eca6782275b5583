#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ingot {

enum class Newlines : std::uint8_t { escape, keep };

/// Valid UTF-8 that cannot steer a terminal: control characters, marks that reorder text, and bytes that are not UTF-8
/// become escapes such as \x1b and \u202e.
std::string plain_text(std::string_view text, Newlines newlines = Newlines::escape);

} // namespace ingot

#pragma once

#include <string_view>

namespace ingot {

/// Throws Fault::package when a variant in a plan's text has too many steps or expressions. It takes one pass and no
/// memory, where parsing such a text would take gigabytes. Text that is not JSON is left for the parser to refuse.
void check_list_lengths(std::string_view plan);

} // namespace ingot

#pragma once

// A tensor's elements to and from JSON's numbers.

#include <cstdint>
#include <span>
#include <string>
#include <variant>

#include "base/dtype.hpp"

namespace ingot::serve {

/// A value of JSON that is neither an array nor an object. An unsigned integer is beyond int64.
using Atom = std::variant<std::monostate, bool, std::int64_t, std::uint64_t, double, std::string_view>;

/// Appends the element's bytes. False if the atom is no value of that dtype: nothing is rounded to an integer, wrapped
/// around, or made infinite.
bool read_element(DType dtype, const Atom& atom, std::string& bytes);

/// The most characters that one element takes, with its comma.
std::size_t width_of(DType dtype);
/// Appends the elements, with commas between them. JSON has no NaN or infinity, so those are strings.
void write_elements(DType dtype, std::string_view bytes, std::string& json);

} // namespace ingot::serve

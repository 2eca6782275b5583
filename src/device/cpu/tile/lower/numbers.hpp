// Arithmetic on every element type, in terms of the four kinds of register.
#pragma once

#include <string_view>

#include "device/cpu/tile/lower/builder.hpp"

namespace ingot::tile {

/// Applies a function of the format to operands of type `element`.
Value apply(Builder& builder, std::string_view function, Element element, std::vector<Value> operands);
Value convert(Builder& builder, const Value& value, Element from, Element to, Conversion conversion);

/// Between a value and its bits. The bits above the element's width mean nothing.
Value to_bits(Builder& builder, const Value& value, Element element);
Value from_bits(Builder& builder, const Value& bits, Element element);

} // namespace ingot::tile

#include "device/cpu/tile/lower/numbers.hpp"

#include "device/cpu/tile/routines/routines.hpp"

namespace ingot::tile {
namespace {

bool is_narrow(Element element) { return width(element) < 32; }
bool is_wide(Element element) { return width(element) == 64; }

Value cast(Builder& builder, Cast kind, bool wide, const Value& value) {
  return builder.lanewise(cast_routine(kind), wide, {value});
}

Value zero_extend(Builder& builder, const Value& value, Element element) {
  if (!is_narrow(element)) {
    return value;
  }
  return apply(builder, "and", Element::i32, {value, builder.constant((1U << width(element)) - 1, false)});
}

/// Wraps or rounds what a 32-bit routine computed to the element's own width.
Value fit(Builder& builder, const Value& value, Element element) {
  if (!is_narrow(element)) {
    return value;
  }
  if (is_float(element)) {
    return builder.lanewise(narrow_float(element).round, false, {value});
  }
  return builder.lanewise(cast_routine(Cast::sign_extend), false,
                          {value, builder.constant(32 - width(element), false)});
}

Value float_to_float(Builder& builder, Value value, Element from, Element to, bool toward_zero) {
  if (is_wide(to)) {
    return is_wide(from) ? value : cast(builder, Cast::f32_f64, true, value);
  }
  if (is_wide(from)) {
    const Cast nearest = is_narrow(to) ? Cast::f64_f32_odd : Cast::f64_f32;
    value = cast(builder, toward_zero ? Cast::f64_f32_toward_zero : nearest, false, value);
  }
  if (from == to || width(from) < width(to)) {
    return value;
  }
  return toward_zero && is_narrow(to) ? builder.lanewise(narrow_float(to).round_toward_zero, false, {value})
                                      : fit(builder, value, to);
}

Value integer_to_integer(Builder& builder, Value value, Element from, Element to, bool is_unsigned) {
  if (width(to) <= width(from)) {
    return fit(builder, is_wide(from) && !is_wide(to) ? cast(builder, Cast::i64_i32, false, value) : value, to);
  }
  value = is_unsigned ? zero_extend(builder, value, from) : value;
  return is_wide(to) ? cast(builder, is_unsigned ? Cast::u32_i64 : Cast::i32_i64, true, value) : value;
}

Value integer_to_float(Builder& builder, Value value, Element from, Element to, bool is_unsigned) {
  if (is_unsigned && !is_wide(from)) {
    const Element roomy = is_narrow(from) ? Element::i32 : Element::i64;
    return integer_to_float(builder, integer_to_integer(builder, value, from, roomy, true), roomy, to, false);
  }
  if (to == Element::f32) {
    return cast(builder, is_wide(from) ? (is_unsigned ? Cast::u64_f32 : Cast::i64_f32) : Cast::i32_f32, false, value);
  }
  value = cast(builder, is_wide(from) ? (is_unsigned ? Cast::u64_f64 : Cast::i64_f64) : Cast::i32_f64, true, value);
  return float_to_float(builder, value, Element::f64, to, false);
}

Value float_to_integer(Builder& builder, Value value, Element from, Element to, bool is_unsigned) {
  if (!is_wide(from) && !is_wide(to) && !is_unsigned) {
    return fit(builder, cast(builder, Cast::f32_i32, false, value), to);
  }
  value = float_to_float(builder, value, from, Element::f64, false);
  if (is_wide(to)) {
    return cast(builder, is_unsigned ? Cast::f64_u64 : Cast::f64_i64, true, value);
  }
  return fit(builder, cast(builder, is_unsigned ? Cast::f64_u32 : Cast::f64_i32, false, value), to);
}

} // namespace

Value apply(Builder& builder, std::string_view function, Element element, std::vector<Value> operands) {
  const Function& found = *find_function(function);
  if (found.has(Function::is_unsigned)) {
    for (Value& operand : operands) {
      operand = zero_extend(builder, operand, element);
    }
  }
  const bool compares = found.has(Function::compares);
  const Value result = builder.lanewise(found.routine(element), is_wide(element) && !compares, operands);
  return compares || found.has(Function::exact) ? result : fit(builder, result, element);
}

Value convert(Builder& builder, const Value& value, Element from, Element to, Conversion conversion) {
  if (conversion == Conversion::bits) {
    return from_bits(builder, to_bits(builder, value, from), to);
  }
  const bool is_unsigned = conversion == Conversion::as_unsigned;
  if (is_integer(from)) {
    return is_integer(to) ? integer_to_integer(builder, value, from, to, is_unsigned)
                          : integer_to_float(builder, value, from, to, is_unsigned);
  }
  return is_integer(to) ? float_to_integer(builder, value, from, to, is_unsigned)
                        : float_to_float(builder, value, from, to, conversion == Conversion::toward_zero);
}

Value to_bits(Builder& builder, const Value& value, Element element) {
  return is_float(element) && is_narrow(element) ? builder.lanewise(narrow_float(element).encode, false, {value})
                                                 : value;
}

Value from_bits(Builder& builder, const Value& bits, Element element) {
  return is_float(element) && is_narrow(element) ? builder.lanewise(narrow_float(element).decode, false, {bits})
                                                 : fit(builder, bits, element);
}

} // namespace ingot::tile

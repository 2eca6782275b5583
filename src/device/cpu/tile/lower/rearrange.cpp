#include "device/cpu/tile/lower/rearrange.hpp"

#include "device/cpu/tile/lower/numbers.hpp"
#include "device/cpu/tile/routines/routines.hpp"

namespace ingot::tile {
namespace {

View nothing() { return View::pin(~uint32_t{0}, 0); }

void connect(View& view, int to_shift, int from_shift, int bits) {
  for (int bit = 0; bit < bits; ++bit) {
    view.source[to_shift + bit] = from_shift + bit;
  }
}

std::vector<Value> view_all(Builder& builder, std::vector<Value> values, const View& view) {
  for (Value& value : values) {
    value = builder.view(value, view);
  }
  return values;
}

/// True where `bit` of the index is set.
Value bit_is_set(Builder& builder, int bit) {
  return apply(builder, "ne", Element::i32, {builder.iota(1U << bit), builder.constant(0, false)});
}

} // namespace

View broadcast_view(const Shape& from, const Shape& to) {
  View view = nothing();
  for (int axis = 0; axis < from.rank; ++axis) {
    connect(view, to.shift(axis), from.shift(axis), from.bits[axis]);
  }
  return view;
}

View transpose_view(const Shape& from, const Shape& to, std::span<const uint64_t> order) {
  View view = nothing();
  for (int axis = 0; axis < to.rank; ++axis) {
    connect(view, to.shift(axis), from.shift(static_cast<int>(order[axis])), to.bits[axis]);
  }
  return view;
}

View slice_view(const Shape& from, int axis, uint32_t index) {
  View view = nothing();
  connect(view, 0, 0, from.shift(axis));
  connect(view, from.shift(axis), from.shift(axis - 1), from.shift(-1) - from.shift(axis - 1));
  view.fixed = index << from.shift(axis);
  return view;
}

Value join(Builder& builder, const Value& first, const Value& second) {
  View raised = nothing();
  connect(raised, 1, 0, max_index_bits - 1);
  return builder.select(bit_is_set(builder, 0), builder.view(second, raised), builder.view(first, raised));
}

Value gather(Builder& builder, const Value& source, const Shape& from, const Value& indices, const Shape& to,
             int axis) {
  const auto with = [&](const char* function, const Value& value, uint32_t number) {
    return apply(builder, function, Element::i32, {value, builder.constant(number, false)});
  };
  const uint32_t inner = (1U << to.shift(axis)) - 1;
  const Value outer = with("shl", builder.iota(to.mask() & ~to.mask(axis) & ~inner), from.shift(axis - 1));
  const Value others = apply(builder, "or", Element::i32, {outer, builder.iota(inner)});
  const Value along = with("shl", with("and", indices, from.size(axis) - 1), from.shift(axis));
  const Value flat = apply(builder, "or", Element::i32, {others, along});
  return builder.emit({Node::Kind::pure, {gather_routine(source.wide)}}, {.varying = flat.varying, .wide = source.wide},
                      std::array{builder.expand(source, from.mask()), flat});
}

// Folding one half onto the other, from the highest bit down, keeps the operands consecutive and the rounding error
// low.
std::vector<Value> reduce(Builder& builder, std::vector<Value> values, const Shape& shape, int axis,
                          const Combiner& combine) {
  for (int bit = shape.shift(axis - 1) - 1; bit >= shape.shift(axis); --bit) {
    const std::vector<Value> lower = view_all(builder, values, View::pin(1U << bit, 0));
    values = combine(lower, view_all(builder, values, View::pin(1U << bit, 1U << bit)));
  }
  return view_all(builder, values, slice_view(shape, axis, 0));
}

// Sklansky's scan: in blocks that double, each element of the later half takes in the total of the earlier half.
std::vector<Value> scan(Builder& builder, std::vector<Value> values, const Shape& shape, int axis, bool reverse,
                        const Combiner& combine) {
  for (int bit = shape.shift(axis); bit < shape.shift(axis - 1); ++bit) {
    const uint32_t below = shape.mask(axis) & ((1U << bit) - 1);
    const View total = View::pin(below | 1U << bit, reverse ? 1U << bit : below);
    const std::vector<Value> combined = combine(view_all(builder, values, total), values);
    const Value upper = bit_is_set(builder, bit);
    for (size_t index = 0; index < values.size(); ++index) {
      values[index] = reverse ? builder.select(upper, values[index], combined[index])
                              : builder.select(upper, combined[index], values[index]);
    }
  }
  return values;
}

} // namespace ingot::tile

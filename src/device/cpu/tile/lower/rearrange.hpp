// The instructions that work across elements, in terms of the bits of an element's index.
#pragma once

#include <functional>

#include "device/cpu/tile/lower/builder.hpp"

namespace ingot::tile {

View broadcast_view(const Shape& from, const Shape& to);
View transpose_view(const Shape& from, const Shape& to, std::span<const uint64_t> order);
/// Drops `axis`, taking position `index` along it.
View slice_view(const Shape& from, int axis, uint32_t index);

Value join(Builder& builder, const Value& first, const Value& second);
Value gather(Builder& builder, const Value& source, const Shape& from, const Value& indices, const Shape& to, int axis);

/// Emits a combiner, element by element, on whole tiles: from the earlier values and the later ones.
using Combiner = std::function<std::vector<Value>(const std::vector<Value>&, const std::vector<Value>&)>;

/// Both emit the combiner once for each bit of the axis, so that any combiner at all runs vectorised.
std::vector<Value> reduce(Builder& builder, std::vector<Value> values, const Shape& shape, int axis,
                          const Combiner& combine);
std::vector<Value> scan(Builder& builder, std::vector<Value> values, const Shape& shape, int axis, bool reverse,
                        const Combiner& combine);

} // namespace ingot::tile

#pragma once

#include <vector>

#include "compiler/ir/index.hpp"

namespace ingot::compiler {

using Shape = std::vector<Index>;
/// One coordinate for each axis.
using Point = std::vector<Index>;
/// Some axes of a tensor, or all of them, from the outermost in memory to the innermost.
using Order = std::vector<int>;

Order row_major(std::size_t rank);
Index count_of(const Shape& shape);
/// The sizes of these axes, in this order.
Shape sizes_along(const Shape& shape, const Order& order);

/// Variable k for axis k.
Point variables_of(const Shape& shape);
Point substitute(const Point& point, std::span<const Index> values);

/// The place of a point among all the points on these axes.
Index flatten(const Point& point, const Shape& shape, const Order& order);
/// The inverse: sets the point's coordinates on these axes.
void unflatten(const Index& place, const Shape& shape, const Order& order, Point& point);
Point unflatten(const Index& place, const Shape& shape, const Order& order);

} // namespace ingot::compiler

#include "compiler/ir/shape.hpp"

#include <numeric>

#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {

Order row_major(std::size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Index count_of(const Shape& shape) { return std::accumulate(shape.begin(), shape.end(), Index(1), std::multiplies()); }

Shape sizes_along(const Shape& shape, const Order& order) {
  Shape sizes;
  for (const int axis : order) {
    sizes.push_back(shape[axis]);
  }
  return sizes;
}

Point variables_of(const Shape& shape) {
  Point point;
  for (const Index& size : shape) {
    point.push_back(Index::variable(static_cast<int>(point.size()), size));
  }
  return point;
}

Point substitute(const Point& point, std::span<const Index> values) {
  Point moved;
  for (const Index& coordinate : point) {
    moved.push_back(coordinate.substitute(values));
  }
  return moved;
}

Index flatten(const Point& point, const Shape& shape, const Order& order) {
  Index place;
  for (const int axis : order) {
    place = place * shape[axis] + point[axis];
  }
  return place;
}

void unflatten(const Index& place, const Shape& shape, const Order& order, Point& point) {
  auto outermost = order.begin();
  for (; outermost != order.end() && shape[*outermost] == 1; ++outermost) {
    point[*outermost] = 0;
  }
  Index rest = place;
  Index stride = 1;
  for (auto axis = order.end(); axis != outermost;) {
    --axis;
    stride = stride * shape[*axis];
    const Index above = axis == outermost ? Index() : floor_div(place, stride);
    point[*axis] = rest - shape[*axis] * above;
    rest = above;
  }
}

Point unflatten(const Index& place, const Shape& shape, const Order& order) {
  Point point(shape.size());
  unflatten(place, shape, order, point);
  return point;
}

} // namespace ingot::compiler

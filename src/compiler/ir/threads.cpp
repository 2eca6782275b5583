// Which elements of a group's members each of its threads has.
#include <algorithm>

#include "compiler/ir/body.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

bool combines(const Node& node) { return node.op == Op::reduce || node.op == Op::scan; }

/// The axes of a reduction's operand that are its rows, or its columns, in their order in memory.
Order axes_of(const Program& program, const Node& node, bool columns) {
  Order order = program[node.operands[0]].order;
  std::erase_if(order, [&](int axis) { return std::ranges::binary_search(node.axes, axis) != columns; });
  return order;
}

} // namespace

Point point_of(const Program& program, const Group& group, const Group::Member& member, int side) {
  const Node& node = program[member.value];
  const Node& domain = program.domain(member.value);
  const Index across = group.distance != 0 ? floor_div(group.columns, 2) : group.columns;
  const Index own = Index::variable(kColumn, across);
  const Index column = group.distance != 0 ? own + (floor_div(own, group.distance) + side) * group.distance : own;
  Index row = Index::variable(kRow, group.rows);
  if (group.kind == Group::Kind::heavy) {
    if (is_heavy(node.op)) {
      Point point = thread_point(program, node);
      point.back() = group.distance != 0 ? column : point.back();
      return point;
    }
    row = thread_row(program, program[group.members.front().value]);
  }
  if (combines(node) && member.place != Group::Place::run) {
    Point point(domain.shape.size());
    unflatten(row, domain.shape, axes_of(program, node, false), point);
    unflatten(column, domain.shape, axes_of(program, node, true), point);
    return point;
  }
  Index place = row + (floor_div(row, group.inner) * (group.columns - 1) + column) * group.inner;
  if (member.place == Group::Place::repeated) {
    const Index count = count_of(domain.shape);
    const std::optional<Index> repeats = exact_div(group.rows * group.columns, count);
    place = repeats ? floor_div(place, *repeats) : floor_mod(place, count);
  } else if (member.place == Group::Place::pair) {
    place = row * across + own;
  }
  return unflatten(member.place == Group::Place::row ? row : place, domain.shape,
                   member.order.empty() ? domain.order : member.order);
}

Group group_of(const Program& program, Value value) {
  const Node& node = program[value];
  const Shape& shape = program.domain(value).shape;
  if (node.op == Op::step) {
    return {.kind = Group::Kind::step, .members = {{value}}};
  }
  if (is_heavy(node.op)) {
    const Extents extents = extents_of(program, node);
    return {.kind = Group::Kind::heavy,
            .rows = extents.matrices * extents.rows,
            .columns = extents.columns,
            .members = {{value, is_by_row(node) ? Group::Place::row : Group::Place::element}}};
  }
  if (!combines(node)) {
    return {.rows = count_of(shape), .members = {{value}}};
  }
  const Order& order = program.domain(value).order;
  const auto last = std::ranges::find_if(order.rbegin(), order.rend(), [&](int axis) {
    return shape[axis] != 1 && std::ranges::binary_search(node.axes, axis);
  });
  return {.kind = Group::Kind::reduction,
          .rows = count_of(sizes_along(shape, axes_of(program, node, false))),
          .columns = count_of(sizes_along(shape, node.axes)),
          .inner = last == order.rend() ? 1 : count_of(sizes_along(shape, {order.rbegin(), last})),
          .members = {{value}}};
}

Index address_of(const Program& program, const Group& group, const Group::Member& member, int side) {
  const Node& node = program[member.value];
  Point point = point_of(program, group, member, side);
  for (auto axis = node.axes.rbegin(); node.op == Op::reduce && axis != node.axes.rend(); ++axis) {
    point.erase(point.begin() + *axis);
  }
  return flatten(point, node.shape, node.order);
}

} // namespace ingot::compiler

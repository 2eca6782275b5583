#include <algorithm>
#include <bit>

#include "compiler/ir/builder.hpp"
#include "compiler/ir/simplify.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

constexpr std::int64_t kMostUnrolled = 9;
// So many programs fill a GPU, and one that has fewer elements than this is not worth another launch.
constexpr std::int64_t kPrograms = 512;
constexpr std::int64_t kLeastShare = 8192;
// Where rows are neighbours in memory, a program takes about so many.
constexpr std::int64_t kRowsTogether = 32;
// A share that is a multiple of this keeps its loads wide.
constexpr std::int64_t kAlignment = 16;

/// A reduction's operand, seen as its kept axes and then one axis of all the columns.
struct Flat {
  Shape rows;
  Index columns;
  Value operand;
  Order kept;
  Order combined;

  Flat(const Builder& builder, const Node& node)
      : operand(node.operands[0]), kept(row_major(builder[operand].shape.size())), combined(builder[operand].order) {
    std::erase_if(kept, [&](int axis) { return std::ranges::binary_search(node.axes, axis); });
    std::erase_if(combined, [&](int axis) { return !std::ranges::binary_search(node.axes, axis); });
    rows = sizes_along(builder[operand].shape, kept);
    columns = count_of(sizes_along(builder[operand].shape, combined));
  }

  /// The operand's point, where the first coordinates of `row` are those of the kept axes.
  [[nodiscard]] Point at(const Builder& builder, const Point& row, const Index& column) const {
    Point point(kept.size() + combined.size());
    for (std::size_t axis = 0; axis < kept.size(); ++axis) {
      point[kept[axis]] = row[axis];
    }
    unflatten(column, builder[operand].shape, combined, point);
    return point;
  }
};

Value unrolled(Builder& builder, const Node& node, const Flat& flat) {
  Value total = builder.constant(flat.rows, identity_of(node.combine, node.dtype));
  for (std::int64_t column = 0; column < *flat.columns.constant(); ++column) {
    const Value next = builder.view(flat.operand, flat.rows, flat.at(builder, variables_of(flat.rows), column));
    total = column == 0 && node.combine != Op::add ? next : builder.elementwise(node.combine, {total, next});
  }
  return total;
}

/// A size that may be far larger than the example's counts as large.
std::int64_t likely(const Index& size) {
  constexpr long double kFar = 1 << 20;
  const bool far = size.interval().high >= kFar && size.interval().high < 0x1p62L;
  return far && !size.constant() ? std::max<std::int64_t>(size.hint(), kFar) : std::max<std::int64_t>(size.hint(), 1);
}

std::int64_t shares_for(const Builder& builder, const Node& node, const Flat& flat) {
  const Node& operand = builder[flat.operand];
  const auto innermost = std::ranges::find_if(operand.order.rbegin(), operand.order.rend(),
                                              [&](int axis) { return operand.shape[axis] != 1; });
  const bool across = innermost != operand.order.rend() && !std::ranges::binary_search(node.axes, *innermost);
  const Index count = count_of(flat.rows);
  const std::int64_t rows = likely(count);
  const std::int64_t together = across ? std::min(rows, kRowsTogether) : 1;
  const std::int64_t columns = count.constant() ? likely(flat.columns) : flat.columns.hint();
  const std::int64_t shares = std::min(kPrograms * together / rows, columns / (kLeastShare / together));
  return shares < 4 ? 1 : static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(shares)));
}

Value split(Builder& builder, const Node& node, const Flat& flat, std::int64_t shares) {
  const int axis = static_cast<int>(flat.rows.size());
  const Index share = ceil_div(flat.columns, shares * kAlignment) * kAlignment;
  const Scalar identity = identity_of(node.combine, node.dtype);
  Shape shape = flat.rows;
  shape.insert(shape.end(), {shares, share});
  const Point point = variables_of(shape);
  const Index column = point[axis] * share + point[axis + 1];
  const Value parts = builder.pad(flat.operand, builder.constant(shape, identity), flat.at(builder, point, column),
                                  {flat.columns - 1 - column});
  const Value totals = builder.combine(Op::reduce, node.combine, parts, {axis + 1});
  const Value running = builder.combine(node.op, node.combine, totals, {axis});
  if (node.op == Op::reduce) {
    return running;
  }
  Point previous(point.begin(), point.end() - 1);
  previous.back() = previous.back() - 1;
  const Value before = builder.pad(running, builder.constant(shape, identity), previous, {previous.back()});
  const Value own = builder.combine(Op::scan, node.combine, parts, {axis + 1});
  const Point result = variables_of(node.shape);
  const Index place = flatten(result, node.shape, flat.combined);
  Point at = sizes_along(result, flat.kept);
  at.insert(at.end(), {floor_div(place, share), floor_mod(place, share)});
  return builder.view(builder.elementwise(node.combine, {before, own}), node.shape, at);
}

} // namespace

void shape_reductions(Program& program) {
  program =
      pruned(rebuild(program, [](Builder& builder, Node node, Value) {
               if (node.op != Op::reduce && node.op != Op::scan) {
                 return builder.add(std::move(node));
               }
               const Flat flat(builder, node);
               if (node.op == Op::reduce && flat.columns.constant().value_or(kMostUnrolled + 1) <= kMostUnrolled) {
                 return unrolled(builder, node, flat);
               }
               const std::int64_t shares = shares_for(builder, node, flat);
               return shares > 1 ? split(builder, node, flat, shares) : builder.add(std::move(node));
             }).program);
}

} // namespace ingot::compiler

#include "compiler/ir/layout.hpp"

#include <algorithm>
#include <cmath>

#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

/// Whether a value changes along one of its axes, as far as its own node shows.
bool follows(const Node& node, int axis) {
  if (node.op == Op::view || node.op == Op::index) {
    return std::ranges::any_of(node.at, [&](const Index& x) { return mentions(x, axis); });
  }
  return node.op != Op::constant && node.op != Op::empty && node.op != Op::real && node.shape[axis] != 1;
}

double elements_read(const Node& node) {
  double count = node.op == Op::index ? 0 : 1;
  for (std::size_t axis = 0; axis < node.shape.size(); ++axis) {
    count *= follows(node, static_cast<int>(axis)) ? std::max<double>(node.shape[axis].hint(), 2) : 1;
  }
  return count;
}

/// By how far a step along each axis moves in the source. An axis that does not move keeps its place.
Order order_of_map(const Program& program, const Node& node) {
  const Node& source = program[node.operands.front()];
  const Index address = flatten(node.at, source.shape, source.order);
  const int rank = static_cast<int>(node.shape.size());
  const auto address_after = [&](int axis) {
    return static_cast<double>(address.evaluate([&](const Atom& atom) -> std::int64_t {
      if (atom.kind == Atom::Kind::symbol) {
        return atom.hint == 0 || atom.hint == 1 ? 2 : atom.hint;
      }
      return axis >= 0 &&
             (atom.id < rank ? atom.id == axis : follows(program[index_operands(node)[atom.id - rank]], axis));
    }));
  };
  std::vector<double> steps;
  Order moving;
  for (int axis = 0; axis < rank; ++axis) {
    steps.push_back(std::abs(address_after(axis) - address_after(-1)));
    if (steps.back() != 0) {
      moving.push_back(axis);
    }
  }
  std::ranges::stable_sort(moving, std::ranges::greater(), [&](int axis) { return steps[axis]; });
  Order order = row_major(rank);
  auto next = moving.begin();
  for (int& axis : order) {
    axis = steps[axis] != 0 ? *next++ : axis;
  }
  return order;
}

Order without_axes(const Order& order, const std::vector<int>& dropped) {
  Order kept;
  for (const int axis : order) {
    if (!std::ranges::binary_search(dropped, axis)) {
      kept.push_back(axis - static_cast<int>(std::ranges::lower_bound(dropped, axis) - dropped.begin()));
    }
  }
  return kept;
}

} // namespace

bool mentions(const Index& x, int variable) {
  bool found = false;
  x.visit([&](const AtomRef& atom) { found |= atom->kind == Atom::Kind::variable && atom->id == variable; });
  return found;
}

int operations_in(const Point& point) {
  int count = 0;
  for (const Index& x : point) {
    x.visit([&](const AtomRef& atom) {
      // A long operand counts for more, or a chain of rolls could lengthen one without end.
      const auto terms = static_cast<int>(atom->left.terms().size());
      count += atom->varies && atom->kind != Atom::Kind::variable ? 1 + terms * terms / 16 : 0;
    });
  }
  return count;
}

Order natural_order(const Program& program, const Node& node) {
  if (is_elementwise(node.op)) {
    const auto reads = [&](Value operand) { return elements_read(program[operand]); };
    return program[*std::ranges::max_element(node.operands, {}, reads)].order;
  }
  switch (node.op) {
  case Op::view:
  case Op::pad:
  case Op::gather:
    return order_of_map(program, node);
  case Op::scatter:
  case Op::scan:
    return program[node.operands.front()].order;
  case Op::reduce:
    return without_axes(program[node.operands.front()].order, node.axes);
  default:
    return row_major(node.shape.size());
  }
}

Index address_of(const Program& program, Value value) {
  const Node& node = program[value];
  const Node& holder = program[program.holder(value)];
  return flatten(node.op == Op::view ? node.at : variables_of(node.shape), holder.shape, holder.order);
}

std::optional<Strided> strided(const Program& program, Value value) {
  Strided found{0, std::vector<Index>(program[value].shape.size())};
  for (const auto& [coefficient, product] : parts_of(address_of(program, value))) {
    const std::vector<AtomRef>& factors = product.terms().front().factors;
    if (factors.size() > 1 || (factors.size() == 1 && factors.front()->kind != Atom::Kind::variable)) {
      return std::nullopt;
    }
    (factors.empty() ? found.offset : found.strides[factors.front()->id]) = coefficient;
  }
  return found;
}

bool fills_holder(const Program& program, Value value, const Order& order) {
  const Shape& shape = program[value].shape;
  const Index count = count_of(shape);
  return count == count_of(program[program.holder(value)].shape) &&
         (count == 0 || address_of(program, value) == flatten(variables_of(shape), shape, order));
}

} // namespace ingot::compiler

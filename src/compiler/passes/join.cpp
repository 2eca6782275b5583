#include "compiler/passes/join.hpp"

#include <algorithm>

#include "compiler/ir/body.hpp"
#include "compiler/ir/prove.hpp"
#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

using Kind = Group::Kind;
using Place = Group::Place;

/// A template finishes its result with elementwise work and scatters. The parts of one attention share a kernel.
std::optional<Place> place_in_template(const Program& program, const Group& group, const Group& own) {
  const Node& first = program[group.members.front().value];
  const Node& node = program[own.members.front().value];
  if (own.kind == Kind::heavy) {
    const auto key = [](const Node& n) { return std::tie(n.op, n.operands, n.at, n.bits, n.exact); };
    const bool same = first.op == Op::attention && key(first) == key(node);
    return same ? std::optional(own.members.front().place) : std::nullopt;
  }
  // The tuner runs a template on made-up values, on which a check could fail.
  if (own.kind != Kind::pointwise || node.op == Op::check) {
    return std::nullopt;
  }
  if (own.rows == group.rows * group.columns) {
    return Place::element;
  }
  return first.op == Op::attention && own.rows == group.rows ? std::optional(Place::row) : std::nullopt;
}

/// Whether there is a thread for each element, and an element for each thread.
bool covers(const Index& threads, const Index& count) {
  const std::optional<Index> repeats = exact_div(threads, count);
  return repeats ? is_non_negative(*repeats - 1) : is_non_negative(threads - count) && is_non_negative(count - 1);
}

/// The group with the member added, judging only by the numbers of threads.
std::optional<Group> with_member(const Program& program, Group group, const Group& own) {
  const Value value = own.members.front().value;
  const Index threads = group.rows * group.columns;
  std::optional<Place> place = Place::element;
  if (group.kind == Kind::heavy) {
    place = place_in_template(program, group, own);
  } else if (group.kind == Kind::step || own.kind == Kind::step || own.kind == Kind::heavy) {
    return std::nullopt;
  } else if (own.kind == Kind::reduction && group.kind == Kind::pointwise) {
    const bool by_row = threads != own.rows * own.columns;
    if (by_row &&
        (threads != own.rows || std::ranges::count(group.members, Place::repeated, &Group::Member::place) > 0)) {
      return std::nullopt;
    }
    std::ranges::for_each(group.members, [&](auto& member) { member.place = by_row ? Place::row : member.place; });
    group = {Kind::reduction, own.rows, own.columns, own.inner, group.members};
  } else if (own.kind == Kind::reduction) {
    if (group.kind != Kind::reduction || group.rows != own.rows || group.columns != own.columns) {
      return std::nullopt;
    }
  } else if (own.rows != threads) {
    place = group.kind == Kind::reduction && own.rows == group.rows ? Place::row : Place::repeated;
    if (place == Place::repeated && !(program[value].op == Op::check && covers(threads, own.rows))) {
      return std::nullopt;
    }
  }
  if (!place) {
    return std::nullopt;
  }
  group.members.push_back({value, *place});
  return group;
}

bool holds_what_it_reads(const Program& program, const Group& group) {
  const Body body(program, group, group.members.back());
  const std::set<Value> reads = body.reads();
  const auto is_read = [&](const Group::Member& member) { return reads.contains(member.value); };
  // A template has few threads, and is no place for work that does not follow from its result.
  if (group.kind == Kind::heavy && !is_heavy(program[group.members.back().value].op) &&
      std::ranges::none_of(group.members, is_read)) {
    return false;
  }
  return std::none_of(group.members.begin(), group.members.end() - 1, [&](const Group::Member& member) {
    return is_read(member) && (program[member.value].op == Op::scatter ||
                               !body.reads_only_at(member.value, address_of(program, group, member)));
  });
}

/// The orders of the values from which the last member follows element by element, and those in which the threads go
/// through the other members.
std::set<Order> other_orders(const Program& program, const Group& group) {
  const Value value = group.members.back().value;
  std::set<Order> orders;
  for (const Group::Member& member : group.members) {
    if (!member.order.empty() && member.order.size() == program.domain(value).shape.size()) {
      orders.insert(member.order);
    }
  }
  std::set<Value> found{program[value].op == Op::scatter ? program[value].operands[1] : value};
  // Operands come earlier, so the walk meets each addition.
  for (auto at = found.rbegin(); at != found.rend(); ++at) {
    const Node& node = program[*at];
    orders.insert(node.order);
    if ((*at == value || !node.stored) && (is_elementwise(node.op) || node.op == Op::copy)) {
      found.insert(node.operands.begin(), node.operands.end());
    }
  }
  orders.erase(program.domain(value).order);
  return orders;
}

} // namespace

std::optional<Group> joined(const Program& program, const Group& group, const Group& own) {
  std::optional<Group> larger = with_member(program, group, own);
  if (!larger || holds_what_it_reads(program, *larger)) {
    return larger;
  }
  // A template holds a whole tile, which it can store either way round.
  for (const Order& order : group.kind == Kind::heavy ? other_orders(program, *larger) : std::set<Order>()) {
    larger->members.back().order = order;
    if (holds_what_it_reads(program, *larger)) {
      return larger;
    }
  }
  return std::nullopt;
}

std::optional<Group> united(const Program& program, const Group& first, const Group& second) {
  std::set<Value> values;
  for (const Group* group : {&first, &second}) {
    if (group->kind == Kind::heavy || group->kind == Kind::step || group->members.empty()) {
      return std::nullopt;
    }
    for (const Group::Member& member : group->members) {
      values.insert(member.value);
    }
  }
  // A check may come before the values of its group, but it cannot give the group its threads.
  std::vector<Value> ordered(values.begin(), values.end());
  std::ranges::stable_partition(ordered, [&](Value value) { return program[value].op != Op::check; });
  std::optional<Group> whole = group_of(program, ordered.front());
  for (const Value value : std::span(ordered).subspan(1)) {
    whole = whole ? joined(program, *whole, group_of(program, value)) : std::nullopt;
  }
  return whole;
}

} // namespace ingot::compiler

#include "compiler/passes/join.hpp"

#include <algorithm>
#include <bit>

#include "compiler/ir/body.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/ir/prove.hpp"
#include "compiler/ir/simplify.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

using Kind = Group::Kind;
using Place = Group::Place;

// Columns nearer than this are stored in short pieces, which only few rows can afford. A tile must hold whole pairs of
// blocks, or lie within one.
constexpr std::int64_t kLeastDistance = 8;
constexpr std::int64_t kWidestHalf = 128;

bool has_one_sum(const Program& program, const Group& group) {
  const auto is_matmul = [&](const Group::Member& member) { return program[member.value].op == Op::matmul; };
  return group.distance == 0 && std::ranges::count_if(group.members, is_matmul) == 1;
}

/// Whether each thread has one sum of a matmul, and shares its work with no other.
bool is_plain_matmul(const Program& program, const Group& group) {
  return has_one_sum(program, group) && std::ranges::count(group.members, Place::run, &Group::Member::place) == 0;
}

/// A template finishes its result with elementwise work and scatters. The parts of one attention share a kernel.
std::optional<Place> place_in_template(const Program& program, const Group& group, const Group& own) {
  const Node& first = program[group.members.front().value];
  const Node& node = program[own.members.front().value];
  if (own.kind == Kind::heavy) {
    const auto key = [](const Node& n) { return std::tie(n.op, n.operands, n.at, n.axes, n.bits, n.exact); };
    const bool same = first.op == Op::attention && key(first) == key(node);
    return same ? std::optional(own.members.front().place) : std::nullopt;
  }
  if (node.op == Op::reduce && node.number == kRun) {
    const bool fits = own.inner == 1 && own.rows * kRun == group.rows * group.columns && exact_div(group.columns, kRun);
    return fits && has_one_sum(program, group) ? std::optional(Place::run) : std::nullopt;
  }
  // The tuner runs a template on made-up values, on which a check could fail.
  if (own.kind != Kind::pointwise || node.op == Op::check) {
    return std::nullopt;
  }
  if (own.rows == group.rows * group.columns) {
    return Place::element;
  }
  if (group.distance != 0 && own.rows * 2 == group.rows * group.columns) {
    return Place::pair;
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
    return is_read(member) &&
           (program[member.value].op == Op::scatter || member.place == Place::run ||
            !body.reads_only_at(member.value, {address_of(program, group, member, 0),
                                               address_of(program, group, member, group.sides_of(member) - 1)}));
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

std::optional<Group> joined_as_it_is(const Program& program, const Group& group, const Group& own) {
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

std::optional<Group> joined_by_all(const Program& program, std::optional<Group> whole, std::span<const Value> values) {
  for (const Value value : values) {
    if (whole && program[value].op == Op::matmul) {
      const std::set<Value> reads = Body(program, group_of(program, value)).reads();
      if (std::ranges::any_of(whole->members, [&](const auto& member) { return reads.contains(member.value); })) {
        return std::nullopt;
      }
      whole->members.push_back({value});
    } else if (whole) {
      whole = joined_as_it_is(program, *whole, group_of(program, value));
    }
  }
  return whole;
}

/// How far apart the elements are that a value reads of one of the group's members.
std::set<std::int64_t> distances_of(const Program& program, const Group& group, const Group& own) {
  std::set<std::int64_t> found;
  const Body body(program, own);
  for (const Term& a : body.terms) {
    if (a.kind != Term::Kind::load ||
        std::ranges::count(group.members, static_cast<Value>(a.bits), &Group::Member::value) == 0) {
      continue;
    }
    for (const Term& b : body.terms) {
      found.insert(b.kind == a.kind && b.bits == a.bits ? (b.index - a.index).constant().value_or(0) : 0);
    }
  }
  return found;
}

/// Whether one loop can compute both, with one load of the left operand.
bool are_siblings(const Program& program, const Group& first, const Group& second) {
  if (!is_plain_matmul(program, first) || !is_plain_matmul(program, second)) {
    return false;
  }
  Node a = program[first.members.front().value];
  const Node& b = program[second.members.front().value];
  a.operands[1] = b.operands[1];
  return a.same_value(b);
}

} // namespace

std::optional<Group> paired(const Program& program, const Group& group, std::int64_t distance) {
  const bool suits = distance >= (group.rows.interval().high <= kFewRows ? 1 : kLeastDistance) &&
                     (std::has_single_bit(static_cast<std::uint64_t>(distance)) || distance % kWidestHalf == 0);
  if (!suits || !is_plain_matmul(program, group) || group.columns.constant().value_or(1) % (2 * distance) != 0) {
    return std::nullopt;
  }
  Group start = group_of(program, group.members.front().value);
  start.distance = distance;
  std::vector<Value> others;
  std::ranges::transform(std::span(group.members).subspan(1), std::back_inserter(others), &Group::Member::value);
  return joined_by_all(program, start, others);
}

std::optional<Group> joined(const Program& program, const Group& group, const Group& own) {
  std::optional<Group> larger = joined_as_it_is(program, group, own);
  if (larger || own.kind != Kind::pointwise || !is_plain_matmul(program, group)) {
    return larger;
  }
  for (const std::int64_t distance : distances_of(program, group, own)) {
    if (const std::optional<Group> pairs = paired(program, group, distance); pairs && !larger) {
      larger = joined_as_it_is(program, *pairs, own);
    }
  }
  return larger;
}

std::optional<Group> united(const Program& program, const Group& first, const Group& second) {
  std::set<Value> values;
  for (const Group* group : {&first, &second}) {
    if (group->kind == Kind::step || group->members.empty() ||
        (group->kind == Kind::heavy && !are_siblings(program, first, second))) {
      return std::nullopt;
    }
    for (const Group::Member& member : group->members) {
      values.insert(member.value);
    }
  }
  // A check may come before the values of its group, but it cannot give the group its threads.
  std::vector<Value> ordered(values.begin(), values.end());
  std::ranges::stable_partition(ordered, [&](Value value) { return program[value].op != Op::check; });
  return joined_by_all(program, group_of(program, ordered.front()), std::span(ordered).subspan(1));
}

} // namespace ingot::compiler

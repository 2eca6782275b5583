#include "compiler/ir/body.hpp"

#include <algorithm>

#include "compiler/ir/heavy.hpp"
#include "compiler/ir/prove.hpp"
#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

using Kind = Term::Kind;

bool is_small_float(DType dtype) { return is_floating(dtype) && size_of(dtype) < 4; }

} // namespace

Body::Body(const Program& program, const Group& group) : program_(program), group_(group) {
  for (const Group::Member& member : group.members) {
    add(member);
  }
}

Body::Body(const Program& program, const Group& group, const Group::Member& member) : program_(program), group_(group) {
  add(member);
}

std::set<Value> Body::reads() const {
  std::set<Value> values;
  for (const Term& term : terms) {
    if (term.kind == Kind::load) {
      values.insert(static_cast<Value>(term.bits));
    }
  }
  return values;
}

bool Body::reads_only_at(Value value, const std::vector<Index>& addresses) const {
  return std::ranges::none_of(terms, [&](const Term& term) {
    return term.kind == Kind::load && static_cast<Value>(term.bits) == value &&
           std::ranges::count(addresses, term.index) == 0;
  });
}

void Body::add(const Group::Member& member) {
  for (int side = 0; side < group_.sides_of(member); ++side) {
    add_side(member, side);
  }
}

void Body::add_side(const Group::Member& member, int side) {
  const Value value = member.value;
  const Node& node = program_[value];
  const Point point = point_of(program_, group_, member, side);
  const bool has_column = member.place != Group::Place::row && group_.kind != Group::Kind::pointwise;
  const unsigned varies =
      1U << kRow | (has_column && (node.op != Op::reduce || member.place == Group::Place::run) ? 1U << kColumn : 0);
  // A load that does not follow the column has no mask for it, and there may be no columns.
  const TermId mask =
      has_column && group_.kind == Group::Kind::reduction ? where_non_negative(kAlways, group_.columns - 1) : kAlways;
  sources.insert(node.source);
  if (node.op == Op::check) {
    const TermId term = term_of(node.operands[0], point, mask);
    const TermId holds = inside(term, node.limits[0], node.limits[1]);
    // Where there are columns for certain, each row need not repeat the check for each.
    const bool by_row = mask == kAlways && (terms[holds].varies & 1U << kColumn) == 0;
    checks.push_back({value, holds, term, by_row ? 1U << kRow : varies});
  } else if (node.op == Op::scatter) {
    add_scatter(value, point, mask, varies);
  } else {
    const TermId term = define(value, point, mask);
    stores.push_back({value, address_of(program_, group_, member, side), term, kAlways, varies});
    members_[value].push_back(stores.back());
  }
}

void Body::add_scatter(Value value, const Point& point, TermId mask, unsigned varies) {
  const Node& node = program_[value];
  const TermId update = term_of(node.operands[1], point, mask);
  const Index address = flatten(indexed(node, point, mask), node.shape, node.order);
  stores.push_back({value, address, update, mask, varies, node.combine});
}

Point Body::indexed(const Node& node, const Point& point, TermId& mask) {
  Point variables = point;
  const TermId outer = mask;
  for (std::size_t k = 0; k < node.limits.size(); ++k) {
    const TermId term = term_of(index_operands(node)[k], point, outer);
    mask = both(mask, inside(term, 0, node.limits[k]));
    variables.push_back(Index::variable(kFirstTerm + term, node.limits[k]));
  }
  return substitute(node.at, variables);
}

/// With zeros, which a masked load gives by itself.
TermId Body::padded(Value value, const Point& point, const Point& conditions, TermId mask) {
  const DType dtype = program_[value].dtype;
  TermId holds = kAlways;
  for (const Index& condition : conditions) {
    if (is_non_negative(-1 - condition)) {
      return constant({dtype, 0});
    }
    holds = where_non_negative(holds, condition);
  }
  const TermId inner = both(mask, holds);
  const TermId source = term_of(value, point, inner);
  const bool masked = terms[source].kind == Kind::load && terms[source].operands == std::vector{inner};
  return holds == kAlways || masked ? source : compute(Op::select, {holds, source, constant({dtype, 0})});
}

TermId Body::term_of(Value value, const Point& point, TermId mask) {
  const Node& node = program_[value];
  if (const auto member = members_.find(value); member != members_.end()) {
    const std::vector<Store>& sides = member->second;
    return (sides.size() == 1 || sides[0].address == flatten(point, node.shape, node.order) ? sides[0] : sides[1]).term;
  }
  if (node.stored) {
    return keep({.kind = Kind::load,
                 .dtype = node.dtype,
                 .operands = mask == kAlways ? std::vector<TermId>() : std::vector{mask},
                 .index = flatten(point, node.shape, node.order),
                 .bits = static_cast<std::uint64_t>(value)});
  }
  const auto [known, fresh] = computed_.try_emplace({value, mask, point});
  return fresh ? known->second = define(value, point, mask) : known->second;
}

TermId Body::define(Value value, const Point& point, TermId mask) {
  const Node& node = program_[value];
  const auto operand = [&](int index) { return term_of(node.operands[index], point, mask); };
  if (node.op != Op::view && !node.operands.empty()) {
    sources.insert(node.source);
  }
  switch (node.op) {
  case Op::empty:
  case Op::constant:
    return constant({node.dtype, node.bits});
  case Op::real:
    return keep({.kind = Kind::real, .dtype = node.dtype, .bits = static_cast<std::uint64_t>(node.number)});
  case Op::index:
    return index(node.at[0].substitute(point));
  case Op::copy:
    return operand(0);
  case Op::view:
    return term_of(node.operands[0], substitute(node.at, point), mask);
  case Op::pad: {
    const Node& otherwise = program_[node.operands[1]];
    if (otherwise.op == Op::constant && otherwise.bits == 0) {
      return padded(node.operands[0], substitute(node.at, point), substitute(node.limits, point), mask);
    }
    TermId holds = kAlways;
    for (const Index& condition : substitute(node.limits, point)) {
      if (is_non_negative(-1 - condition)) {
        return operand(1);
      }
      holds = where_non_negative(holds, condition);
    }
    const TermId source = term_of(node.operands[0], substitute(node.at, point), both(mask, holds));
    return holds == kAlways ? source : compute(Op::select, {holds, source, operand(1)});
  }
  case Op::gather: {
    TermId valid = mask;
    const Point at = indexed(node, point, valid);
    const TermId source = term_of(node.operands[0], at, valid);
    const bool masked = terms[source].kind == Kind::load && terms[source].operands == std::vector{valid};
    return masked ? source : compute(Op::select, {valid, source, constant({node.dtype, 0})});
  }
  case Op::reduce:
  case Op::scan:
    return is_inline(node) ? inline_sum(node, point, mask) : combination(node, point, mask);
  case Op::select:
    if (const Node& chosen = program_[node.operands[1]]; is_inline(chosen)) {
      const TermId wanted = operand(0);
      return compute(Op::select, {wanted, inline_sum(chosen, point, mask, wanted), operand(2)});
    }
    break;
  case Op::matmul:
  case Op::convolution:
  case Op::attention:
    return product(node, point, mask);
  case Op::scores:
    return keep({.kind = Kind::product, .dtype = node.dtype, .bits = kScore});
  case Op::cast:
    return cast(operand(0), node.dtype, node.exact);
  default:
    break;
  }
  std::vector<TermId> operands;
  operands.reserve(node.operands.size());
  for (const Value other : node.operands) {
    operands.push_back(term_of(other, point, mask));
  }
  if (const Term divisor = terms[operands.back()]; (node.op == Op::div || node.op == Op::rem) &&
                                                   is_integral(node.dtype) &&
                                                   (divisor.kind != Kind::constant || divisor.bits == 0)) {
    const TermId is_zero = compute(Op::eq, {operands[1], constant({node.dtype, 0})});
    operands[1] = compute(Op::select, {is_zero, constant({node.dtype, 1}), operands[1]});
  }
  const Op op = node.op == Op::quick_div && node.exact ? Op::div : node.op;
  return keep({.kind = Kind::compute, .dtype = node.dtype, .op = op, .function = node.function, .operands = operands});
}

/// The threads of a matmul's row share the work where they all need the same sum.
TermId Body::inline_sum(const Node& node, Point point, TermId mask, TermId wanted) {
  const Index& extent = program_[node.operands[0]].shape.back();
  bool shared = program_[group_.members.front().value].op == Op::matmul && mask == kAlways && wanted == kAlways &&
                keys_.value_or(extent) == extent;
  for (const Index& coordinate : point) {
    coordinate.visit([&](const AtomRef& atom) { shared &= atom->kind != Atom::Kind::variable || atom->id == kRow; });
  }
  keys_ = shared ? extent : keys_;
  point.push_back(Index::variable(shared ? kKey : kTurn, extent));
  Term term{.kind = shared ? Kind::line : Kind::loop,
            .dtype = node.dtype,
            .operands = {term_of(node.operands[0], point, mask)},
            .bits = static_cast<std::uint64_t>(extent.hint())};
  if (wanted != kAlways) {
    term.operands.push_back(wanted);
  }
  return keep(std::move(term));
}

TermId Body::combination(const Node& node, const Point& point, TermId mask) {
  const Kind kind = group_.kind == Group::Kind::heavy ? Kind::run : node.op == Op::reduce ? Kind::reduce : Kind::scan;
  return keep(
      {.kind = kind, .dtype = node.dtype, .op = node.combine, .operands = {term_of(node.operands[0], point, mask)}});
}

TermId Body::product(const Node& node, const Point& point, TermId mask) {
  const bool second = node.op == Op::matmul && products_++ > 0;
  const std::vector<Read> reads = reads_of(program_, node);
  const std::size_t known = factors.empty() ? 0 : second && group_.distance == 0 ? 1 : reads.size();
  for (const auto& [source, at, conditions] : std::span(reads).subspan(known)) {
    factors.push_back(padded(source, at, conditions, mask));
  }
  const std::uint64_t part = is_by_row(node) ? static_cast<unsigned>(node.number) : 0;
  const TermId sum = keep({.kind = Kind::product, .dtype = node.dtype, .bits = second ? kSecond : part});
  const bool scaled = node.op == Op::matmul && node.operands.size() > 2;
  return scaled ? compute(Op::mul, {sum, term_of(node.operands[2], {point[0], point[1]}, mask)}) : sum;
}

TermId Body::keep(Term term) {
  term.index.visit([&](const AtomRef& atom) {
    if (atom->kind == Atom::Kind::variable && atom->id >= kFirstTerm) {
      term.indices.push_back(atom->id - kFirstTerm);
    } else if (atom->kind == Atom::Kind::variable) {
      term.varies |= 1U << atom->id;
    }
  });
  for (const auto* needed : {&term.operands, &term.indices}) {
    for (const TermId other : *needed) {
      term.varies |= terms[other].varies;
      term.level = std::max(term.level, terms[other].level);
    }
  }
  if (term.kind == Kind::product && term.bits == kScore) {
    term.varies = 1U << kRow | 1U << kKey;
  } else if (term.kind == Kind::reduce || term.kind == Kind::scan || term.kind == Kind::product) {
    const bool by_row = term.kind == Kind::reduce || term.bits == kLargest || term.bits == kTotal;
    term.varies = 1U << kRow | (by_row ? 0 : 1U << kColumn);
    term.level += term.kind == Kind::reduce ? 1 : 0;
  }
  if (term.kind == Kind::line || term.kind == Kind::loop) {
    term.varies = term.kind == Kind::line ? term.varies & ~(1U << kKey) : (term.varies & ~(1U << kTurn)) | 1U << kRow;
  }
  const auto [known, fresh] = known_.try_emplace(term, terms.size());
  if (fresh) {
    terms.push_back(std::move(term));
  }
  return known->second;
}

TermId Body::constant(Scalar value) { return keep({.dtype = value.dtype, .bits = value.bits}); }

TermId Body::index(const Index& value) {
  return value.constant() ? constant(Scalar::of_integer(DType::int64, *value.constant()))
                          : keep({.kind = Kind::index, .dtype = DType::int64, .index = value});
}

TermId Body::both(TermId mask, TermId condition) {
  return mask == kAlways || condition == kAlways ? std::max(mask, condition) : compute(Op::bit_and, {mask, condition});
}

TermId Body::where_non_negative(TermId mask, const Index& value) {
  if (is_non_negative(value)) {
    return mask;
  }
  return both(mask,
              value.varies() ? keep({.kind = Kind::holds, .index = value}) : compute(Op::le, {index(0), index(value)}));
}

TermId Body::inside(TermId term, const Index& low, const Index& high) {
  return both(compute(Op::le, {index(low), term}), compute(Op::lt, {term, index(high)}));
}

TermId Body::compute(Op op, std::vector<TermId> operands) {
  const DType dtype = is_comparison(op) ? DType::boolean : terms[operands.back()].dtype;
  return keep({.kind = Kind::compute, .dtype = dtype, .op = op, .operands = std::move(operands)});
}

/// By the same steps as PyTorch.
TermId Body::cast(TermId term, DType to, bool exact) {
  const Term from = terms[term];
  if (from.dtype == to) {
    return term;
  }
  if (from.op == Op::cast && from.dtype == DType::bfloat16 && !from.exact && is_floating(to)) {
    return cast(from.operands[0], to, exact);
  }
  if (from.dtype != DType::float32 && to != DType::float32 && (is_small_float(from.dtype) || is_small_float(to))) {
    return cast(cast(term, DType::float32, true), to, exact || !is_floating(from.dtype));
  }
  if (to == DType::boolean) {
    return compute(Op::ne, {term, constant({from.dtype, 0})});
  }
  if (is_floating(from.dtype) && is_integral(to) && size_of(to) < 4) {
    return cast(cast(term, DType::int64, true), to, true);
  }
  return keep({.kind = Kind::compute, .dtype = to, .op = Op::cast, .operands = {term}, .exact = exact});
}

} // namespace ingot::compiler

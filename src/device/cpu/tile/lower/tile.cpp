#include "device/cpu/tile/lower/tile.hpp"

#include <algorithm>

#include "device/cpu/tile/lower/numbers.hpp"
#include "device/cpu/tile/routines/lines.hpp"

namespace ingot::tile {
namespace {

constexpr size_t max_parts = 6;
constexpr int max_line_bits = max_index_bits - 1;

Value add_term(Builder& builder, const Value& base, const Term& term) {
  return builder.lanewise(offset_routine(term.index.wide), true,
                          {base, term.index, builder.constant(term.scale, true)});
}

Value sum(Builder& builder, Value base, std::span<const Term> terms) {
  for (const Term& term : terms) {
    base = add_term(builder, base, term);
  }
  return base;
}

std::vector<Value> factors_of(const Tile& mask) {
  return mask.factors.empty() ? std::vector{mask.value} : mask.factors;
}

/// Takes each of `more` into a part that it does not enlarge, or that does not enlarge it. Gives none if one is left.
std::vector<Value> merged(Builder& builder, std::string_view function, Element element, std::vector<Value> parts,
                          std::span<const Value> more) {
  for (const Value& value : more) {
    // A mask of rows stays apart from one of elements, so that an access can skip its rows.
    const bool apart = function == "and" && value.varying != 0 && parts.size() + more.size() <= max_parts;
    auto host = std::ranges::find_if(parts, [&](const Value& part) {
      return apart ? part.varying == value.varying : (value.varying & ~part.varying) == 0;
    });
    if (host == parts.end() && !apart) {
      host = std::ranges::find_if(parts, [&](const Value& part) { return (part.varying & ~value.varying) == 0; });
    }
    if (host != parts.end()) {
      *host = apply(builder, function, element, {*host, value});
    } else {
      parts.push_back(function == "sub" ? apply(builder, function, element, {builder.constant(0, value.wide), value})
                                        : value);
    }
  }
  return parts.size() > 1 && parts.size() <= max_parts ? parts : std::vector<Value>();
}

/// A term's index as the sum of one for the columns and one for the rows, or else of itself and 0.
std::array<Value, 2> separated(Builder& builder, const Term& term, uint32_t rows, uint32_t columns) {
  const Value zero = builder.constant(0, term.index.wide);
  std::array sums{zero, zero};
  for (const Value& addend : term.addends) {
    if ((addend.varying & rows) != 0 && (addend.varying & columns) != 0) {
      return {term.index, zero};
    }
    Value& sum = sums[(addend.varying & columns) != 0 ? 0 : 1];
    sum = sum.reg == zero.reg ? addend : apply(builder, "add", zero.wide ? Element::i64 : Element::i32, {sum, addend});
  }
  return term.addends.empty() ? std::array{term.index, zero} : sums;
}

/// The bits along which pointers or their mask vary.
uint32_t reach(std::span<const Tile> operands) {
  uint32_t varying = operands[1].value.varying;
  for (const Term& term : operands[0].terms) {
    varying |= term.index.varying;
  }
  return varying;
}

/// Splits an access into rows along the last axis that varies. Fills in `access`, and returns the inputs before
/// `value`.
std::vector<Value> address_inputs(Builder& builder, Access& access, const Shape& shape, uint32_t varying,
                                  std::span<const Tile> operands, bool may_shift = true) {
  uint32_t columns = 0;
  for (int axis = shape.rank - 1; axis >= 0 && columns == 0; --axis) {
    columns = varying & shape.mask(axis);
  }
  const uint32_t rows = varying & ~columns;
  access.rows = 1U << std::popcount(rows);
  access.columns = 1U << std::popcount(columns);
  access.item = width(access.element) / 8;

  std::array<std::vector<Term>, 2> terms;
  for (const Term& term : operands[0].terms) {
    terms[(term.index.varying & columns) != 0 ? 1 : 0].push_back(term);
  }
  const auto& [row_terms, column_terms] = terms;
  const bool direct = column_terms.size() == 1 && column_terms[0].scale == access.item;
  // The offsets of the rows seldom depend on the loop or the program, so they are summed apart from the base.
  const Value zero = builder.constant(0, true);
  Term across = direct ? column_terms[0] : Term{sum(builder, zero, column_terms)};
  across.addends.resize(may_shift ? across.addends.size() : 0);
  const auto [index, shift] = separated(builder, across, rows, columns);
  access.shifts = index.reg != across.index.reg;
  const Value& base = operands[0].value;
  const Value row =
      row_terms.empty() ? base : apply(builder, "add", Element::i64, {base, sum(builder, zero, row_terms)});
  access.scale = direct ? access.item : 1;
  access.wide_index = index.wide;

  const Value always = builder.constant(~uint32_t{0}, false);
  std::array masks{always, always};
  for (const Value& factor : factors_of(operands[1])) {
    Value& mask = masks[(factor.varying & columns) != 0 ? 1 : 0];
    mask = mask.reg == always.reg ? factor : apply(builder, "and", Element::i1, {mask, factor});
  }
  const auto by_column = [&](const Value& value, uint32_t& stride) {
    stride = (value.varying & rows) != 0 ? access.columns : 0;
    return builder.expand(value, stride != 0 ? varying : columns);
  };
  return {operands[0].origin,
          builder.expand(row, rows),
          by_column(index, access.index_stride),
          builder.expand(masks[0], rows),
          by_column(masks[1], access.mask_stride),
          builder.expand(shift, rows)};
}

} // namespace

Tile view(Builder& builder, Tile tile, const View& view) {
  const auto each = [&](std::vector<Value>& values) {
    for (Value& value : values) {
      value = builder.view(value, view);
    }
  };
  tile.value = builder.view(tile.value, view);
  for (Term& term : tile.terms) {
    term.index = builder.view(term.index, view);
    each(term.addends);
  }
  each(tile.factors);
  each(tile.addends);
  tile.source = nullptr;
  return tile;
}

Tile conjoin(Builder& builder, const Tile& a, const Tile& b) {
  return {.value = apply(builder, "and", Element::i1, {a.value, b.value}),
          .factors = merged(builder, "and", Element::i1, factors_of(a), factors_of(b))};
}

Tile add(Builder& builder, std::string_view function, Element element, const Tile& a, const Tile& b) {
  const auto parts = [](const Tile& tile) { return tile.addends.empty() ? std::vector{tile.value} : tile.addends; };
  return {.value = apply(builder, function, element, {a.value, b.value}),
          .addends = merged(builder, function, element, parts(a), parts(b))};
}

Tile add_offset(Builder& builder, Tile pointers, const Term& term) {
  if (term.index.varying == 0) {
    pointers.value = add_term(builder, pointers.value, term);
    return pointers;
  }
  if (pointers.terms.size() == max_parts) {
    pointers.terms = {{sum(builder, builder.constant(0, true), pointers.terms)}};
  }
  pointers.terms.push_back(term);
  return pointers;
}

Value addresses(Builder& builder, const Tile& pointers) { return sum(builder, pointers.value, pointers.terms); }

Tile pointers_at(Builder& builder, const Value& addresses, const Value& origin) {
  return addresses.varying == 0 ? Tile{addresses, origin} : Tile{builder.constant(0, true), origin, {{addresses}}};
}

Value any_origin(Builder& builder) { return builder.constant(static_cast<uint32_t>(Access::any_origin), false); }

Tile load(Builder& builder, Access access, const Shape& shape, std::span<const Tile> operands, bool is_volatile) {
  const Value& other = operands[2].value;
  const uint32_t varying = reach(operands);
  std::vector<Value> inputs = address_inputs(builder, access, shape, varying, operands);
  inputs.push_back(other.varying == 0 ? to_bits(builder, other, access.element) : builder.constant(0, other.wide));
  const Routine routine = load_routine(access);
  const Node node = Builder::node(is_volatile ? Node::Kind::observe : Node::Kind::read, routine, access);
  const Value loaded =
      from_bits(builder, builder.emit(node, {.varying = varying, .wide = other.wide}, inputs), access.element);
  if (other.varying != 0) {
    return {builder.select(operands[1].value, loaded, other)};
  }
  const bool lined = has_lines(access.element) && access.index_stride == 0 && access.mask_stride == 0;
  return {.value = loaded,
          .source =
              lined && !is_volatile ? std::make_shared<Source>(Source{access, inputs, builder.epoch()}) : nullptr};
}

bool is_loaded_within(const Tile& tile, Element element) {
  return tile.source != nullptr && is_float(element) && width(element) <= 32 &&
         (element == tile.source->access.element || width(element) > width(tile.source->access.element));
}

Factor factor(Builder& builder, const Tile& tile, const Shape& shape, bool is_right) {
  const Source* source = tile.source.get();
  if (source == nullptr || source->epoch != builder.epoch() || source->access.rows != shape.size(1) ||
      source->access.columns != shape.size(2) || std::max(shape.size(1), shape.size(2)) >> max_line_bits != 0) {
    return {builder.expand(tile.value, shape.mask()), builder.constant(0, true)};
  }
  Access access = source->access;
  std::vector<Value> inputs = source->inputs;
  const Node finder = Builder::node(Node::Kind::read, lines_routine(access.wide_index, is_right), access);
  const uint32_t words = 2 * std::max({access.rows, access.columns, lanes});
  inputs.push_back(builder.emit(finder, {.varying = words - 1, .wide = true}, inputs));
  const Element stored = access.element;
  if (stored != Element::f32 && !is_right) {
    return {tile.value, inputs.back(), stored};
  }
  access.has_lines = true;
  const Routine routine = load_routine(access);
  return {builder.emit(Builder::node(Node::Kind::read, routine, access), tile.value, inputs), inputs.back(), stored};
}

void store(Builder& builder, Access access, const Shape& shape, std::span<const Tile> operands) {
  const uint32_t varying = reach(operands) | operands[2].value.varying;
  std::vector<Value> inputs = address_inputs(builder, access, shape, varying, operands);
  inputs.push_back(builder.expand(to_bits(builder, operands[2].value, access.element), varying));
  const Routine routine = store_routine(access);
  builder.emit(Builder::node(Node::Kind::write, routine, access), {.varying = varying}, inputs);
}

Value atomic(Builder& builder, Access access, const Shape& shape, std::span<const Tile> operands) {
  // Every element takes effect, even where a broadcast made them all the same.
  const uint32_t varying = shape.mask();
  std::vector<Value> inputs = address_inputs(builder, access, shape, varying, operands, false);
  for (const Tile* value : {&operands[2], &operands.back()}) {
    inputs.push_back(builder.expand(to_bits(builder, value->value, access.element), varying));
  }
  Node node = Builder::node(Node::Kind::exchange, atomic_routine(access), access);
  node.cost = 20 * (uint64_t{varying} + 1);
  return from_bits(builder, builder.emit(node, {.varying = varying, .wide = inputs.back().wide}, inputs),
                   access.element);
}

} // namespace ingot::tile

// Pointers, indices and masks stay unevaluated sums and conjunctions, so that an access can take them a row at a time.
#pragma once

#include "device/cpu/tile/lower/builder.hpp"
#include "device/cpu/tile/routines/routines.hpp"

namespace ingot::tile {

struct Term {
  Value index;
  uint64_t scale = 1;
  std::vector<Value> addends; ///< of the index
};

/// A load that a product may replace, as long as the builder's epoch is this one.
struct Source {
  Access access;
  std::vector<Value> inputs;
  size_t epoch = 0;
};

/// What a value of the format is lowered to.
struct Tile {
  Value value;                ///< the numbers; for pointers, the one address that the terms add to
  Value origin;               ///< for pointers: the argument that they derive from, or Access::any_origin
  std::vector<Term> terms;    ///< for pointers
  std::vector<Value> factors; ///< for a mask: values whose conjunction it is, or none
  std::vector<Value> addends; ///< for i32 and i64: values whose sum it is, or none
  std::shared_ptr<const Source> source;
};

Tile view(Builder& builder, Tile tile, const View& view);
Tile conjoin(Builder& builder, const Tile& a, const Tile& b);
/// `function` is "add" or "sub".
Tile add(Builder& builder, std::string_view function, Element element, const Tile& a, const Tile& b);

Tile add_offset(Builder& builder, Tile pointers, const Term& term);
/// Between pointers and their addresses as i64.
Value addresses(Builder& builder, const Tile& pointers);
Tile pointers_at(Builder& builder, const Value& addresses, const Value& origin);
Value any_origin(Builder& builder);

/// One load, store or atomic. `access` comes with its element, operation and source.
Tile load(Builder& builder, Access access, const Shape& shape, std::span<const Tile> operands, bool is_volatile);
void store(Builder& builder, Access access, const Shape& shape, std::span<const Tile> operands);
Value atomic(Builder& builder, Access access, const Shape& shape, std::span<const Tile> operands);

/// Whether the tile is a load's, and each number that it can have is also one of that type of float.
bool is_loaded_within(const Tile& tile, Element element);

/// An operand of a product: its `Lines`, and its numbers, which are loaded only if it has none.
struct Factor {
  Value numbers, lines;
  Element stored = Element::f32;
};
Factor factor(Builder& builder, const Tile& tile, const Shape& shape, bool is_right);

} // namespace ingot::tile

// Lowers `dot`. A right operand that is computed from weights whose columns lie together in memory, as quantised ones
// are, is computed as its transpose. Its loads then copy whole lines, and the product takes it column by column.
#include <algorithm>
#include <optional>

#include "device/cpu/tile/lower/lowering.hpp"
#include "device/cpu/tile/lower/numbers.hpp"
#include "device/cpu/tile/lower/rearrange.hpp"
#include "device/cpu/tile/routines/lines.hpp"

namespace ingot::tile {
namespace {

constexpr int most_visits = 256;

uint32_t varying_of(const Tile& tile) {
  uint32_t varying = tile.value.varying;
  for (const Term& term : tile.terms) {
    varying |= term.index.varying;
  }
  return varying;
}

} // namespace

/// Lowers the instructions that made a matrix once more, for its transpose. Whichever is not used gets dropped.
class Lowering::Turn {
public:
  Turn(Lowering& lowering, const Shape& shape)
      : lowering_(lowering), builder_(lowering.builder_), shape_(shape), turned_(shape) {
    std::swap(turned_.bits[0], turned_.bits[1]);
    view_ = transpose_view(shape_, turned_, std::array<uint64_t, 2>{1, 0});
  }

  /// Nothing where that would not pay, or is not possible.
  std::optional<Value> of(uint32_t value) {
    const Value& own = lowering_.tiles_[value].value;
    if ((own.varying & shape_.mask(0)) == 0 || (own.varying & shape_.mask(1)) == 0) {
      return builder_.view(own, view_);
    }
    const std::pair key(builder_.epoch(), value);
    if (const auto known = lowering_.turned_.find(key); known != lowering_.turned_.end()) {
      return known->second;
    }
    const Instruction* maker = lowering_.makers_[value];
    return lowering_.turned_[key] = maker != nullptr && ++visits_ < most_visits ? made_by(*maker) : std::nullopt;
  }

private:
  std::optional<Value> made_by(const Instruction& at) {
    if (at.opcode == Opcode::transpose) {
      return at.immediates[0] == 1 ? std::optional(lowering_.operand(at, 0).value) : std::nullopt;
    }
    if (at.opcode == Opcode::load) {
      return loaded(at);
    }
    if (at.opcode != Opcode::map && at.opcode != Opcode::convert) {
      return std::nullopt;
    }
    std::vector<Value> operands;
    for (const uint32_t value : at.operands) {
      const std::optional<Value> turned = lowering_.type(value).element != Element::ptr ? of(value) : std::nullopt;
      if (!turned) {
        return std::nullopt;
      }
      operands.push_back(*turned);
    }
    const Element from = lowering_.type(at.operands.back()).element;
    if (at.opcode == Opcode::convert) {
      const auto kind = static_cast<Conversion>(at.immediates[0]);
      return tile::convert(builder_, operands[0], from, lowering_.type(at.results[0]).element, kind);
    }
    const std::string& function = lowering_.kernel_.strings[at.immediates[0]];
    return function == "select" ? builder_.select(operands[0], operands[1], operands[2])
                                : apply(builder_, function, from, operands);
  }

  std::optional<Value> loaded(const Instruction& at) {
    // After an effect, memory may hold something else. A volatile load is one itself.
    if (lowering_.epochs_[at.results[0]] != builder_.epoch() || !strides_by_column(at.operands[0])) {
      return std::nullopt;
    }
    std::vector<Tile> operands = lowering_.operands(at);
    for (Tile& operand : operands) {
      operand = view(builder_, operand, view_);
    }
    return load(builder_, lowering_.access(at), turned_, operands, false).value;
  }

  /// Whether these pointers or indices follow the column only through a multiplication. A wrong guess costs only time.
  bool strides_by_column(uint32_t value) {
    const Shape& shape = lowering_.type(value).shape;
    if ((varying_of(lowering_.tiles_[value]) & (shape.rank == 2 ? shape.mask(1) : shape.mask())) == 0) {
      return true;
    }
    const Instruction* at = lowering_.makers_[value];
    if (at == nullptr || ++visits_ >= most_visits) {
      return false;
    }
    const std::string_view function =
        at->opcode == Opcode::map ? std::string_view(lowering_.kernel_.strings[at->immediates[0]]) : "";
    const bool passes = function == "add" || function == "sub" || at->opcode == Opcode::offset ||
                        at->opcode == Opcode::broadcast || at->opcode == Opcode::reshape ||
                        at->opcode == Opcode::convert;
    return passes ? std::ranges::all_of(at->operands, [&](uint32_t part) { return strides_by_column(part); })
                  : function == "mul";
  }

  Lowering& lowering_;
  Builder& builder_;
  Shape shape_, turned_;
  View view_;
  int visits_ = 0;
};

Factor Lowering::right_factor(const Instruction& at) {
  const Shape& whole = shape(at, 1);
  const Instruction* maker = makers_[at.operands[1]];
  const bool is_matrix = maker != nullptr && maker->opcode == Opcode::reshape && shape(*maker, 0).rank == 2 &&
                         shape(*maker, 0).size(1) == whole.size(2);
  if (is_matrix && operand(at, 1).source == nullptr && whole.size(1) >= lanes) {
    if (const std::optional<Value> turned = Turn(*this, shape(*maker, 0)).of(maker->operands[0])) {
      const Value numbers = builder_.expand(*turned, whole.mask());
      const Node lines =
          Builder::node(Node::Kind::read, own_columns_routine(), Dot{1, 0, whole.size(2), whole.size(1)});
      return {numbers, builder_.emit(lines, {.varying = 2 * whole.size(2) - 1, .wide = true}, std::array{numbers})};
    }
  }
  return factor(builder_, operand(at, 1), whole, true);
}

Value Lowering::dot(const Instruction& at) {
  const Type& out = type(at.results[0]);
  const Dot sizes{out.shape.size(0), out.shape.size(1), out.shape.size(2), shape(at, 0).size(2)};
  Node node = Builder::node(Node::Kind::pure, dot_routine(out.element), sizes);
  node.overwritable = 1U << 2;
  node.cost = (uint64_t{out.shape.mask()} + 1) * sizes.depth / 16;
  if (out.element != Element::f32 || sizes.batch != 1 || sizes.columns < panel_columns) {
    const Value c = dense(at, 2);
    return builder_.emit(node, c, std::array{dense(at, 0), dense(at, 1), c});
  }
  const Factor a = factor(builder_, operand(at, 0), shape(at, 0), false);
  const Factor b = right_factor(at);
  const bool repeats = (operand(at, 2).value.varying & out.shape.mask(1)) == 0;
  const Value c = builder_.expand(operand(at, 2).value, repeats ? out.shape.mask(2) : out.shape.mask());
  Node panels = Builder::node(Node::Kind::read, panels_routine(), Panels{sizes, a.stored, b.stored, repeats});
  panels.overwritable = repeats ? 0 : node.overwritable;
  panels.cost = node.cost;
  return builder_.emit(panels, {.varying = out.shape.mask()}, std::array{a.numbers, b.numbers, c, a.lines, b.lines});
}

} // namespace ingot::tile

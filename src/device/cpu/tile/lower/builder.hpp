// Emits steps, keeping each value as small as its broadcasts allow and moving it out of the loops it doesn't depend on.
#pragma once

#include <bit>
#include <initializer_list>
#include <map>
#include <tuple>

#include "device/cpu/tile/kernel.hpp"
#include "device/cpu/tile/lower/code.hpp"

namespace ingot::tile {

/// A tile of numbers. It depends only on the `varying` bits of an element's index, and its register holds one element
/// for each combination of those. So a reshape or a broadcast moves nothing, and a scalar is any tile with none.
struct Value {
  uint32_t reg = no_register;
  uint32_t offset = 0; ///< in bytes
  uint32_t varying = 0;
  bool wide = false;

  [[nodiscard]] uint32_t count() const { return 1U << std::popcount(varying); }
  bool operator==(const Value&) const = default;
};

/// A rearrangement: bit `k` of the result's index is bit `source[k]` of the operand's, or has no effect when that is
/// -1. The operand's other bits are those of `fixed`.
struct View {
  std::array<int, max_index_bits> source{};
  uint32_t fixed = 0;

  /// Keeps every bit in its place, except those of `pinned`, which take their values from `fixed`.
  static View pin(uint32_t pinned, uint32_t fixed);
};

class Builder {
public:
  Builder();

  Value constant(uint64_t bits, bool wide);
  /// The `varying` bits of each element's index, packed together.
  Value iota(uint32_t varying);
  Value lanewise(Routine routine, bool wide, std::span<const Value> operands);
  Value lanewise(Routine routine, bool wide, std::initializer_list<Value> operands) {
    return lanewise(routine, wide, std::span(operands.begin(), operands.size()));
  }
  Value select(const Value& condition, const Value& then, const Value& otherwise);
  /// `dense` names bits along which the result is to be stored even where it does not vary.
  Value view(const Value& value, const View& view, uint32_t dense = 0);
  Value expand(const Value& value, uint32_t varying) { return view(value, View::pin(0, 0), varying); }

  /// Any other step. `result` gives its `varying` and `wide`; a write has none.
  Value emit(Node node, Value result, std::span<const Value> inputs);

  template <class Settings> static Node node(Node::Kind kind, Routine routine, Settings settings) {
    Node result{kind, {routine}};
    result.step.settings = std::make_shared<Settings>(std::move(settings));
    return result;
  }

  /// A register for `assign` to write: a result of a block, or a parameter of the innermost loop.
  Value variable(uint32_t varying, bool wide);
  /// Sets all the variables at once.
  void assign(std::span<const Value> variables, std::span<const Value> values);

  uint32_t new_label() { return code_.labels++; }
  void place(uint32_t label);
  void jump(Flow flow, uint32_t label, std::span<const Value> condition = {});

  /// Changes with each effect, label and jump. While it stays, a load may be put off.
  [[nodiscard]] size_t epoch() const { return epoch_; }

  void enter_loop() { levels_.emplace_back(); }
  void leave_loop();

  /// What is computed between these two may be skipped, so nothing after them reuses it.
  [[nodiscard]] size_t enter_branch() const { return remembered_.size(); }
  void leave_branch(size_t mark);

  Code finish();

private:
  using Key = std::tuple<uint32_t, uint32_t, std::vector<uint32_t>>;

  Value fresh(Value shape, size_t level);
  void append(Node node, size_t level);
  void add_operand(Node& node, const Value& operand, const Value& result);
  Use lane_use(const Value& operand, uint32_t varying);
  void copy(const Value& to, const Value& from);

  Code code_;
  /// The nodes that run once for a thread, once for a program, and in each open loop.
  std::vector<std::vector<Node>> levels_;
  std::vector<size_t> level_of_;
  size_t nodes_ = 0;
  size_t epoch_ = 0;
  std::map<std::pair<uint64_t, bool>, Value> constants_;
  std::map<Key, uint32_t> shuffles_;
  std::vector<Key> remembered_;
};

} // namespace ingot::tile

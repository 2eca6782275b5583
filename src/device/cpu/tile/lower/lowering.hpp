#pragma once

#include <map>
#include <optional>

#include "device/cpu/tile/lower/tile.hpp"

namespace ingot::tile {

/// Turns a verified kernel into steps. Throws Fault::package when it is too large to run.
class Lowering {
public:
  static Executable lower(Kernel kernel);

private:
  /// A block or a loop that is being lowered.
  struct Target {
    uint32_t label = 0;
    bool is_loop = false;
    std::span<const uint32_t> values;
  };

  explicit Lowering(const Kernel& kernel);

  // control.cpp
  void body(const std::vector<Instruction>& instructions);
  void nested(const Instruction& at, const Target& target);
  void block(const Instruction& at);
  void loop(const Instruction& at);
  void when(const Instruction& at);
  void pass(std::span<const uint32_t> to, std::span<const uint32_t> from);
  void declare(uint32_t value);
  void survey(const std::vector<Instruction>& instructions, std::vector<const Instruction*>& enclosing);
  [[nodiscard]] bool only_shifts(uint32_t value, uint32_t start) const;

  // compute.cpp
  void compute(const Instruction& at);
  Tile result(const Instruction& at);
  Tile map(const Instruction& at);
  Tile convert(const Instruction& at);
  void combine(const Instruction& at);
  void message(const Instruction& at);

  // product.cpp
  class Turn;
  Value dot(const Instruction& at);
  Factor right_factor(const Instruction& at);

  [[nodiscard]] const Type& type(uint32_t value) const { return kernel_.values[value]; }
  [[nodiscard]] const Tile& operand(const Instruction& at, size_t index) const { return tiles_[at.operands[index]]; }
  [[nodiscard]] const Shape& shape(const Instruction& at, size_t index) const { return type(at.operands[index]).shape; }
  Value dense(const Instruction& at, size_t index) {
    return builder_.expand(operand(at, index).value, shape(at, index).mask());
  }
  [[nodiscard]] std::vector<Tile> operands(const Instruction& at) const;
  [[nodiscard]] Access access(const Instruction& at) const;

  const Kernel& kernel_;
  Builder builder_;
  std::vector<Tile> tiles_;
  std::vector<Target> targets_;
  std::vector<const Instruction*> makers_;
  std::vector<size_t> epochs_; ///< for the result of a load, the builder's before it
  /// By the builder's epoch and a matrix: its transpose, which several products may share.
  std::map<std::pair<size_t, uint32_t>, std::optional<Value>> turned_;
  /// The parameters of loops that are pointers, and that every pass moves all by the same distance.
  std::vector<bool> rigid_;
};

} // namespace ingot::tile

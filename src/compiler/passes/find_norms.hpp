#pragma once

#include <map>

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// `x * scale`, where the scale follows from the sum of each row's squares, and then casts and products.
struct Norm {
  std::vector<Value> chain; ///< of an RMS norm: from the node that applies the scale up to the left operand
  Value x = -1;
  Value scale = -1; ///< with one element for each row
  Value squares = -1;

  /// What a layer norm adds: `x` is its `input` less each row's mean. The gain and the bias are weights, with one
  /// element for each column.
  struct Centred {
    Value input;
    std::optional<Value> gain;
    std::optional<Value> bias;
  };
  std::optional<Centred> centred;
};

/// The norms that could be deferred, by their result, which is the left operand of matmuls.
std::map<Value, Norm> find_norms(const Program& program);

} // namespace ingot::compiler

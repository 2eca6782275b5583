#pragma once

// The interpreter's values.

#include "compiler/ir/interpret.hpp"

namespace ingot::compiler {

using Numbers = std::vector<std::int64_t>;

/// In row-major order.
void each_point(const Numbers& sizes, const std::function<void(const Numbers&)>& visit);

/// A point outside it throws Fault::internal.
struct Tensor {
  DType dtype = DType::boolean;
  Numbers sizes;
  Bytes bytes;

  Scalar operator[](const Numbers& point) const;
  void set(const Numbers& point, const Scalar& element);
  [[nodiscard]] std::int64_t count() const;
  void each(const std::function<void(const Numbers&)>& visit) const { each_point(sizes, visit); }
};

/// Fills `out`. `at` has the values of the node's own.
void interpret_heavy(const Node& node, const Numbers& at, std::span<const Tensor* const> operands, Tensor& out);

} // namespace ingot::compiler

#pragma once

// What each elementwise op means. The interpreter and the folding of constants share it.

#include <span>

#include "base/dtype.hpp"
#include "compiler/ir/op.hpp"

namespace ingot::compiler {

/// One element, as the bytes that memory holds.
struct Scalar {
  DType dtype = DType::boolean;
  std::uint64_t bits = 0;

  /// It wraps to an integer type, and rounds to a float.
  static Scalar of_integer(DType dtype, std::int64_t value);
  /// It rounds through float32 to a narrower float, as PyTorch does, and saturates for the 8-bit ones.
  static Scalar of_real(DType dtype, double value);

  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double real() const;

  bool operator==(const Scalar&) const = default;
};

constexpr bool is_signed_integer(DType dtype) { return dtype >= DType::int8 && dtype <= DType::int64; }

/// `result` is the dtype of the result, and `function` is for Op::call.
Scalar apply(Op op, const Function* function, DType result, std::span<const Scalar> operands);
/// What a reduction or a scan starts from.
Scalar identity_of(Op op, DType dtype);

std::ostream& operator<<(std::ostream& out, const Scalar& scalar);

} // namespace ingot::compiler

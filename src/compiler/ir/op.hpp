#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace ingot::compiler {

/// docs/internals/compiler.md defines each, and `Node` says which of its fields each uses.
enum class Op : std::uint8_t {
  input,
  empty,
  constant,
  real,
  index,
  view,
  pad,
  gather,
  scatter,
  reduce,
  scan,
  matmul,
  convolution,
  attention,
  scores,
  check,
  step,
  result,
  copy,
  // All the others are elementwise.
  cast,
  bitcast,
  select,
  add,
  sub,
  mul,
  div,
  rem,
  min,
  max,
  neg,
  abs,
  eq,
  ne,
  lt,
  le,
  bit_and,
  bit_or,
  bit_xor,
  shl,
  shr,
  random,
  quick_div,
  logaddexp,
  sqrt,
  fma,  ///< a * b + c, rounded once
  call, ///< a function of libdevice's
};

enum class Takes : std::uint8_t { anything, numbers, floats, integers, bits };

struct OpInfo {
  std::string_view name;
  int arity = -1; ///< of an elementwise op
  /// `floats` are of 32 and 64 bits, `numbers` are those and the integers, and `bits` are integers and bool.
  Takes takes = Takes::anything;
  int cost = 1; ///< roughly, in instructions
};

struct Function {
  std::string_view name;
  int arity;
  double (*value)(double, double);
  int cost = 12;
  bool jumps = false; ///< the least change of an operand can change the result by much
};

const OpInfo& info_of(Op op);
std::optional<Op> op_named(std::string_view name);
const Function* function_named(std::string_view name);

constexpr bool is_elementwise(Op op) { return op >= Op::cast; }
/// A template computes it, with generated functions that load its operands and finish its result.
constexpr bool is_heavy(Op op) { return op >= Op::matmul && op <= Op::attention; }
constexpr bool is_comparison(Op op) { return op >= Op::eq && op <= Op::le; }

} // namespace ingot::compiler

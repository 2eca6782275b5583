#pragma once

// The heavy ops. Each sums in its own dtype, of at least 32 bits. Unless it is `exact`, it may round float32 operands
// to TF32, and sum 8-bit floats in fewer bits. A matmul of int8 gives int32.
//
//   matmul       a [batch, m, k], b [batch, k, n] -> [batch, m, n]
//                A third operand [batch, m], of its own dtype, multiplies each row. A `number` above 0 cuts the depth
//                into so many taps, which does not change the value.
//
//   convolution  x [batch, positions..., groups, ins], w [groups, outs, taps..., ins]
//                -> [batch, positions..., groups, outs]
//                `axes` has a Window for each axis of positions, and `number` is 1 if it is transposed. Outside its
//                positions, x is 0.
//
//   attention    q [batch, heads, queries, d], k [batch, heads / group, keys, d], v [batch, heads / group, keys, dv]
//                -> [batch, queries, heads, dv]
//                Two operands of the shape [batch, heads, queries, keys] may follow: a mask, which is a bool or is
//                added to the scores; and a factor for each weight, for dropout. `bits` is the scale, as a float64.
//                With an `at`, query i sees the keys up to i + at[0]. A query that sees none gives 0. `number` is an
//                AttentionPart. If it is rescored, the second of those two stands in place of q·k.
//
//   scores       q and k as above, but with no groups -> q·k, [batch, heads, queries, keys]
//                What follows from it does so element by element, and ends in a rescored attention of that q and k. So
//                it is never stored: the template has each element at hand.

#include <bit>

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// What an attention node gives. The last two have no last axis: each query's largest score, and the sum of
/// exp(score - largest).
enum AttentionPart : std::uint8_t { kAttended, kLargest, kTotal };
/// Stands beside those for a thread's second sum: of its other column, or of a second matmul with the same left
/// operand.
constexpr std::uint64_t kSecond = 3;
/// And this for the product of the thread's query and key.
constexpr std::uint64_t kScore = 4;

/// A sum whose `number` is this has so many terms, which are neighbours. No tile of a matmul is narrower.
constexpr int kRun = 16;
/// And one with this `number` is computed wherever it is read. Its terms are along the last axis, whose size is fixed.
constexpr int kInline = -1;

inline bool is_inline(const Node& node) { return node.op == Op::reduce && node.number == kInline; }
inline bool is_by_row(const Node& node) { return node.op == Op::attention && node.number != kAttended; }
inline bool is_rescored(const Node& node) { return node.op == Op::attention && !node.axes.empty(); }
inline double scale_of(const Node& attention) { return std::bit_cast<double>(attention.bits); }

/// Tap t brings input `i * stride + t * dilation - padding` to output i; or, if transposed, input i to that output.
struct Window {
  int stride;
  int padding;
  int dilation;
};

inline Window window_of(const Node& convolution, std::size_t axis) {
  return {convolution.axes[3 * axis], convolution.axes[3 * axis + 1], convolution.axes[3 * axis + 2]};
}

bool has_fitting_operands(const Program& program, const Node& node);

/// The extents of a template's variables.
struct Extents {
  Index matrices;
  Index rows;
  Index columns;
  Index depth;
  /// A matmul's taps; a convolution's, unless it has so few channels that its depth runs over both; attention's keys.
  Index steps = 1;
};

Extents extents_of(const Program& program, const Node& node);
/// The element of the node that a thread of its template has.
Point thread_point(const Program& program, const Node& node);
/// The place of that element among the node's, without their last axis.
Index thread_row(const Program& program, const Node& node);

/// An operand at a point, or 0 where a condition is negative.
struct Read {
  Value value;
  Point at;
  Point conditions;
};

/// One for each operand, in the template's variables.
std::vector<Read> reads_of(const Program& program, const Node& node);

/// Whether it is a weight whose elements are codes, which stand for floats that would take more memory.
bool is_packed(const Node& node);
/// Whether a template's loader computes this operand, from inputs that are much smaller: a quantised weight.
bool is_prologue(const Program& program, const Node& node, std::size_t operand);
/// What must be in memory for the template to run at speed. Its loaders compute the rest of its operands.
std::vector<Value> loaded_by(const Program& program, const Node& node);

/// Whether the value follows element by element from a matmul or a convolution, whose kernel could then store it.
/// Only those after `after` count.
bool is_epilogue(const Program& program, Value value, Value after = -1);

/// With fewer channels than this, a block of a convolution's depth holds several taps.
constexpr std::int64_t kLeastChannels = 16;

} // namespace ingot::compiler

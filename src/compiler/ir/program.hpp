#pragma once

#include <string>
#include <vector>

#include "compiler/ir/scalar.hpp"
#include "compiler/ir/shape.hpp"

namespace ingot::compiler {

/// The place of a node in its program, and so the tensor that the node gives. No value is ever changed.
using Value = int;

/// An Index in a node has variable k for axis k of the node's own shape; in a scatter, for that of its update. The
/// variables after those stand for the values of its index operands, which have that same shape.
struct Node {
  Op op = Op::empty;
  DType dtype = DType::boolean;
  Shape shape;
  /// view: source. pad: source, otherwise. gather: source, indices. scatter: base, update, indices. result: step.
  /// ir/heavy.hpp describes the fields of a matmul, a convolution and attention.
  std::vector<Value> operands;
  /// view, pad, gather: the point to read. scatter: the point to write. index: the value.
  Point at;
  /// pad: the source is read where none is negative. gather, scatter: the extent of each index, outside which nothing
  /// is read or written. check: the least value allowed, and the least above those.
  std::vector<Index> limits;
  /// reduce, scan: the axes. step: the operands that it writes. attention: any, if it is rescored.
  std::vector<int> axes;
  /// reduce, scan: the op. scatter: `add`, `min`, `max`, or `copy` to overwrite.
  Op combine = Op::copy;
  const Function* function = nullptr;
  std::uint64_t bits = 0; ///< of a constant
  /// input, real, step: the caller's number for it. result: which operand of the step, after the step.
  int number = 0;
  /// An input's name, if it is a weight that no call changes. A check's message.
  std::string text;
  /// The result is rounded to its dtype, as eager's is. Otherwise a kernel may keep it wider.
  bool exact = false;

  // What follows is no part of the value.

  /// How it is laid out, if it is stored.
  Order order;
  /// A kernel computes it once for each element. Any other value is computed wherever it is read.
  bool stored = false;
  int source = 0; ///< in Program::sources

  bool same_value(const Node& other) const;
};

/// What an opaque step needs of the order of steps, as Node::bits.
enum class Effect : std::uint8_t {
  none,    ///< it matters only through its results
  kept,    ///< it runs even if nothing uses them
  ordered, ///< and in its place among all such steps, as a collective must
  barrier, ///< and nothing moves across it: it sets symbols, or the host takes part
};

/// Memory. A temporary has no number.
struct Buffer {
  enum class Kind : std::uint8_t { input, output, temporary };
  Kind kind = Kind::temporary;
  int number = 0;
  Index bytes;
};

struct Copy {
  Value value;
  int from;
  int to;
};

/// One launch, or one opaque step. A launch has a thread for each row and column.
struct Group {
  enum class Kind : std::uint8_t { pointwise, tiled, reduction, heavy, step };
  /// Which of a member's elements a thread has: that of its row and column, that of its row, or one that others have
  /// too. In a matmul also: one for its two columns; or one term of a sum over a run of columns.
  enum class Place : std::uint8_t { element, row, repeated, pair, run };
  struct Member {
    Value value;
    Place place = Place::element;
    /// The order in which the threads go through its domain, if that is not the domain's own.
    Order order;
  };

  Kind kind = Kind::pointwise;
  Index rows = 1;
  Index columns = 1;
  /// How many rows lie between one column and the next, in the order of the members' elements.
  Index inner = 1;
  std::vector<Member> members;
  std::vector<Copy> copies; ///< made first
  /// Unless it is 0, each thread of a matmul has two columns that are so far apart, as a rotary embedding needs.
  std::int64_t distance = 0;

  /// How many elements of the member a thread has.
  [[nodiscard]] int sides_of(const Member& member) const {
    return distance != 0 && member.place == Place::element ? 2 : 1;
  }
};

/// Where a node came from: one of PyTorch's ops, at a line of the model.
struct Source {
  std::string op;
  std::string line;
};

struct Program {
  /// Each after its operands.
  std::vector<Node> nodes;
  /// Each is handed over in row-major order.
  std::vector<Value> outputs;
  /// By the number of an input, what the input must hold afterwards.
  std::vector<std::pair<int, Value>> writes;
  std::vector<Source> sources{1};

  // The later passes fill these.

  /// In the order in which they run.
  std::vector<Group> groups;
  std::vector<Buffer> buffers;
  /// By value; -1 for one that never leaves its kernel.
  std::vector<int> buffer_of;
  std::vector<Copy> last_copies;

  const Node& operator[](Value value) const { return nodes[value]; }
  [[nodiscard]] Value size() const { return static_cast<Value>(nodes.size()); }
  /// The outputs, and then the written values.
  [[nodiscard]] std::vector<Value> results() const;
  /// The value whose memory an operand of a step, a scatter's base or a result uses: itself, or what it is a view of.
  [[nodiscard]] Value holder(Value value) const {
    return nodes[value].op == Op::view ? nodes[value].operands.front() : value;
  }
  /// The value whose memory a scatter or a step's result takes over, if it is one of those.
  [[nodiscard]] std::optional<Value> overwritten(Value value) const;
  /// The value that holds a step's operand afterwards. A step is followed by a result for each operand that it writes.
  [[nodiscard]] Value after_step(Value step, int operand) const;
  /// A copy of `empty`: memory that nothing need fill.
  [[nodiscard]] bool is_blank(Value value) const {
    return nodes[value].op == Op::copy && nodes[nodes[value].operands.front()].op == Op::empty;
  }
  /// The node whose shape and order a kernel's threads follow to compute this one.
  [[nodiscard]] const Node& domain(Value value) const;
  /// By value: the nodes that have it as an operand, each once.
  [[nodiscard]] std::vector<std::vector<Value>> users() const;
};

/// The variables of a node's domain, and then one for each index operand.
Point variables_of(const Shape& domain, std::span<const Index> extents);
/// The operands of a gather or a scatter that are indices.
std::span<const Value> index_operands(const Node& node);

std::string_view name_of(Group::Kind kind);
std::string print(const Program& program);
/// Throws Fault::internal, naming the node and the model's line.
void verify(const Program& program);

} // namespace ingot::compiler

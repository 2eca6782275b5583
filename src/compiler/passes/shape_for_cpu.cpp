// The CPU device multiplies at full speed only what it can read in place: whole lines of the left operand, and panels
// of the right one. These passes give it those.
#include "compiler/ir/builder.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/ir/simplify.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

constexpr std::int64_t kPanel = 64;
// A smaller weight stays in the cache and is soon packed. Fewer rows take it as it is stored, at the speed of memory.
constexpr std::int64_t kLeastPackedBytes = 128 << 10;
constexpr std::int64_t kLeastRows = 16;
// Panels are held beside their weights.
constexpr std::int64_t kMostPackedBytes = 128 << 20;

Value copied(Builder& builder, Value value) {
  const Node& node = builder[value];
  return builder.add({.op = Op::copy,
                      .dtype = node.dtype,
                      .shape = node.shape,
                      .operands = {value},
                      .order = row_major(node.shape.size())});
}

/// The last axis of positions gets its zeros in memory. A window along it is then one line, which stands for channels.
void join_last_taps(Builder& builder, Node& node) {
  const Shape x = builder[node.operands[0]].shape;
  Shape w = builder[node.operands[1]].shape;
  const std::size_t last = x.size() - 3;
  const auto [stride, padding, dilation] = window_of(node, last - 1);
  const std::int64_t channels = x.back().constant().value_or(0);
  const std::int64_t taps = w[w.size() - 2].constant().value_or(0);
  if (node.number != 0 || w[0] != 1 || dilation != 1 || channels >= kLeastChannels ||
      channels * taps < kLeastChannels) {
    return;
  }
  Shape lines(x.begin(), x.end() - 2);
  const Index reached = maximum((node.shape[last] - 1) * stride + taps, 0) * channels;
  lines[last] = floor_div(reached + (kLeastRun - 1), kLeastRun) * kLeastRun;
  Point at = variables_of(lines);
  at.insert(at.end(), {0, floor_mod(at[last], channels)});
  at[last] = floor_div(at[last], channels) - padding;
  const Value zeros = builder.constant(lines, Scalar::of_real(builder[node.operands[0]].dtype, 0));
  const Value padded = copied(builder, builder.pad(node.operands[0], zeros, at, {at[last], x[last] - 1 - at[last]}));

  Shape windows = x;
  windows[last] = node.shape[last];
  windows.back() = w.back() = taps * channels;
  w[w.size() - 2] = 1;
  at = variables_of(windows);
  at[last] = at[last] * (stride * channels) + at.back();
  at.resize(lines.size());
  node.operands = {builder.view(padded, windows, at), builder.reshape(node.operands[1], w)};
  std::ranges::copy(std::array{1, 0, 1}, node.axes.end() - 3);
}

/// The same value, read from memory in which the rows of each panel follow one another.
Value in_panels(Builder& builder, Value value, std::size_t columns) {
  const Shape shape = builder[value].shape;
  Shape panels = shape;
  panels.erase(panels.begin() + static_cast<std::ptrdiff_t>(columns));
  panels.insert(panels.begin() + 1, floor_div(shape[columns], kPanel));
  panels.emplace_back(kPanel);

  Point from = variables_of(panels);
  const Index column = from[1] * kPanel + from.back();
  from.pop_back();
  from.erase(from.begin() + 1);
  from.insert(from.begin() + static_cast<std::ptrdiff_t>(columns), column);

  Point to = variables_of(shape);
  const Index own = to[columns];
  to.erase(to.begin() + static_cast<std::ptrdiff_t>(columns));
  to.insert(to.begin() + 1, floor_div(own, kPanel));
  to.push_back(floor_mod(own, kPanel));
  return builder.view(copied(builder, builder.view(value, panels, from)), shape, to);
}

/// Whether it is a float32 weight or a part of one, in whatever layout.
bool is_weight(const Program& program, Value value) {
  const std::int64_t count = count_of(program[value].shape).hint();
  while (program[value].op == Op::view || program[value].op == Op::copy) {
    value = program[value].operands[0];
  }
  const Node& node = program[value];
  return node.op == Op::input && !node.text.empty() && node.dtype == DType::float32 &&
         count <= count_of(node.shape).hint();
}

} // namespace

void join_taps(Program& program) {
  program = rebuild(program, [](Builder& builder, Node node, Value /*old*/) {
              if (node.op == Op::convolution) {
                join_last_taps(builder, node);
              }
              return builder.add(std::move(node));
            }).program;
}

void pack_panels(Program& program) {
  std::map<Value, Value> packed;
  std::int64_t room = kMostPackedBytes;
  const auto pack = [&](Builder& builder, Node& node, const Extents& extents) {
    Value& right = node.operands[1];
    const std::int64_t bytes = count_of(builder[right].shape).constant().value_or(0) * size_of(DType::float32);
    const bool suits = is_weight(builder.program, right) && extents.columns.hint() % kPanel == 0;
    if (suits && !packed.contains(right) && extents.rows.hint() >= kLeastRows && bytes >= kLeastPackedBytes &&
        bytes <= room) {
      packed[right] = in_panels(builder, right, node.op == Op::matmul ? 2 : 1);
      room -= bytes;
    }
    right = packed.contains(right) ? packed[right] : right;
  };
  program = pruned(rebuild(program, [&](Builder& builder, Node node, Value old) {
                     if (node.op == Op::matmul || node.op == Op::convolution) {
                       pack(builder, node, extents_of(program, program[old]));
                     }
                     return builder.add(std::move(node));
                   }).program);
}

} // namespace ingot::compiler

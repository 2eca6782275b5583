#include "compiler/ir/heavy.hpp"

#include <algorithm>

#include "compiler/ir/body.hpp"
#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

// Up to here one tile spans an axis, so a prologue computes each element of the other operand once.
constexpr long double kOneTile = 64;
constexpr int kLongestPrologue = 24;
// Up to here, to unpack a weight in each tile should cost less than to write it out and read it back.
constexpr long double kMostUnpacking = 1024;
constexpr int kLongestUnpacking = 64;
constexpr int kLongestEpilogue = 64;

Shape part_of(const Shape& shape, int first, int dropped) { return {shape.begin() + first, shape.end() - dropped}; }

Point coordinates(const Index& place, const Shape& shape) { return unflatten(place, shape, row_major(shape.size())); }

bool convolution_fits(const Node& node, const Shape& x, const Shape& w) {
  const std::size_t rank = x.size();
  return rank > 3 && w.size() == rank && node.shape.size() == rank && node.axes.size() == 3 * (rank - 3) &&
         node.shape[0] == x[0] && x[rank - 2] == w[0] && x.back() == w.back() &&
         part_of(node.shape, static_cast<int>(rank) - 2, 0) == Shape{w[0], w[1]};
}

bool attention_fits(const Program& program, const Node& node) {
  const auto shape = [&](std::size_t index) -> const Shape& { return program[node.operands[index]].shape; };
  if (node.operands.size() < 3 || node.operands.size() > 5 || shape(0).size() != 4 || shape(2).size() != 4) {
    return false;
  }
  const Shape& q = shape(0);
  const Shape& v = shape(2);
  const auto scores = [&](Value value) { return program[value].shape == Shape{q[0], q[1], q[2], v[2]}; };
  return q[0] == v[0] && exact_div(q[1], v[1]) && shape(1) == Shape{v[0], v[1], v[2], q[3]} && node.at.size() <= 1 &&
         (!is_rescored(node) || node.operands.size() == 5) &&
         node.shape == part_of({q[0], q[2], q[1], v[3]}, 0, is_by_row(node) ? 1 : 0) &&
         std::ranges::all_of(std::span(node.operands).subspan(3), scores);
}

std::vector<Read> convolution_reads(const Program& program, const Node& node, const Extents& extents) {
  const Shape& x = program[node.operands[0]].shape;
  const Shape terms = part_of(program[node.operands[1]].shape, 2, 0);
  const Index depth = Index::variable(kDepth, extents.depth);
  Point term = coordinates(depth, terms);
  if (extents.depth == terms.back()) {
    term = coordinates(Index::variable(kTap, extents.steps), part_of(terms, 0, 1));
    term.push_back(depth);
  }
  Read input{node.operands[0], thread_point(program, node), {}};
  Read filter{node.operands[1], part_of(input.at, static_cast<int>(x.size()) - 2, 0), {}};
  filter.at.insert(filter.at.end(), term.begin(), term.end());
  input.at.back() = term.back();
  for (std::size_t axis = 0; axis + 1 < term.size(); ++axis) {
    const auto [stride, padding, dilation] = window_of(node, axis);
    const Index shift = term[axis] * dilation - padding;
    Index& position = input.at[axis + 1];
    if (node.number == 0) {
      position = position * stride + shift;
    } else {
      input.conditions.push_back(-floor_mod(position - shift, stride));
      position = floor_div(position - shift, stride);
    }
    input.conditions.insert(input.conditions.end(), {position, x[axis + 1] - 1 - position});
  }
  return {input, filter};
}

std::vector<Read> attention_reads(const Program& program, const Node& node, const Extents& extents) {
  const Point own = thread_point(program, node);
  const Index key = Index::variable(kKey, extents.steps);
  const Index depth = Index::variable(kDepth, extents.depth);
  const Index shared =
      floor_div(own[2], *exact_div(program[node.operands[0]].shape[1], program[node.operands[1]].shape[1]));
  std::vector<Read> reads{{node.operands[0], {own[0], own[2], own[1], depth}, {}},
                          {node.operands[1], {own[0], shared, key, depth}, {}},
                          {node.operands[2], {own[0], shared, key, Index::variable(kColumn, extents.columns)}, {}}};
  for (const Value value : std::span(node.operands).subspan(3)) {
    reads.push_back({value, {own[0], own[2], own[1], key}, {}});
  }
  return reads;
}

double bytes_of(const Node& node) { return static_cast<double>(count_of(node.shape).hint() * size_of(node.dtype)); }

} // namespace

bool has_fitting_operands(const Program& program, const Node& node) {
  const Shape& a = program[node.operands[0]].shape;
  const Shape& b = program[node.operands[1]].shape;
  if (node.op == Op::scores) {
    return a.size() == 4 && b.size() == 4 && b == Shape{a[0], a[1], b[2], a[3]} &&
           node.shape == Shape{a[0], a[1], a[2], b[2]};
  }
  if (node.op != Op::matmul) {
    return node.op == Op::convolution ? convolution_fits(node, a, b) : attention_fits(program, node);
  }
  return a.size() == 3 && b.size() == 3 && b == Shape{a[0], a[2], b[2]} && node.shape == Shape{a[0], a[1], b[2]} &&
         (node.operands.size() == 2 ||
          (program[node.operands[2]].shape == Shape{a[0], a[1]} && program[node.operands[2]].dtype == node.dtype));
}

Extents extents_of(const Program& program, const Node& node) {
  const Shape& a = program[node.operands[0]].shape;
  if (node.op == Op::matmul) {
    const int taps = std::max(node.number, 1);
    return {a[0], a[1], node.shape[2], floor_div(a[2], taps), taps};
  }
  if (node.op == Op::attention) {
    const Shape& v = program[node.operands[2]].shape;
    return {a[0] * a[1], a[2], v[3], a[3], v[2]};
  }
  const Shape& w = program[node.operands[1]].shape;
  const Index taps = count_of(part_of(w, 2, 1));
  const bool by_tap = w.back().hint() >= kLeastChannels;
  return {w[0], count_of(part_of(node.shape, 0, 2)), w[1], by_tap ? w.back() : taps * w.back(), by_tap ? taps : 1};
}

Point thread_point(const Program& program, const Node& node) {
  const Extents extents = extents_of(program, node);
  const Index matrix = Index::variable(kMatrix, extents.matrices);
  const Index row = Index::variable(kRow, extents.rows);
  Point point{matrix, row};
  if (node.op == Op::convolution) {
    point = coordinates(row, part_of(node.shape, 0, 2));
    point.push_back(matrix);
  } else if (node.op == Op::attention) {
    point = coordinates(matrix, {node.shape[0], node.shape[2]});
    point.insert(point.begin() + 1, row);
  }
  if (!is_by_row(node)) {
    point.push_back(Index::variable(kColumn, extents.columns));
  }
  return point;
}

Index thread_row(const Program& program, const Node& node) {
  return flatten(thread_point(program, node), node.shape, row_major(node.shape.size() - (is_by_row(node) ? 0 : 1)));
}

std::vector<Read> reads_of(const Program& program, const Node& node) {
  const Extents extents = extents_of(program, node);
  if (node.op != Op::matmul) {
    return (node.op == Op::convolution ? convolution_reads : attention_reads)(program, node, extents);
  }
  const Point own = thread_point(program, node);
  const Index depth = Index::variable(kTap, extents.steps) * extents.depth + Index::variable(kDepth, extents.depth);
  return {{node.operands[0], {own[0], own[1], depth}, {}}, {node.operands[1], {own[0], depth, own[2]}, {}}};
}

bool is_packed(const Node& node) {
  const bool codes = (size_of(node.dtype) == 1 && node.dtype != DType::boolean) || node.dtype == DType::int32;
  return node.op == Op::input && !node.text.empty() && codes;
}

bool is_prologue(const Program& program, const Node& node, std::size_t operand) {
  // Triton fails to compile a float64 matmul of anything that was loaded narrower.
  if (node.op != Op::matmul || node.dtype == DType::float64) {
    return false;
  }
  const Value holder = program.holder(node.operands[operand]);
  std::vector<Value> found{holder};
  double bytes = 0;
  bool unpacks = false;
  for (std::size_t next = 0; next < found.size(); ++next) {
    const Node& part = program[found[next]];
    const bool cheap = part.op == Op::view || (is_elementwise(part.op) && part.op != Op::call);
    if ((!cheap && !part.operands.empty()) || next == kLongestUnpacking) {
      return false;
    }
    bytes += part.op == Op::input ? bytes_of(part) : 0;
    unpacks |= is_packed(part);
    std::ranges::copy_if(part.operands, std::back_inserter(found),
                         [&](Value value) { return std::ranges::count(found, value) == 0; });
  }
  const auto rows = node.shape[operand == 0 ? 2 : 1].interval();
  const bool pays = unpacks ? rows.low <= kMostUnpacking : rows.high <= kOneTile && found.size() <= kLongestPrologue;
  return pays && bytes > 0 && bytes < 0.6 * bytes_of(program[holder]);
}

bool is_epilogue(const Program& program, Value value, Value after) {
  const Index count = count_of(program[value].shape);
  std::vector<Value> found{value};
  for (std::size_t next = 0; next < std::min<std::size_t>(found.size(), kLongestEpilogue); ++next) {
    const Node& part = program[found[next]];
    if ((part.op == Op::matmul || part.op == Op::convolution) && found[next] > after) {
      return true;
    }
    std::ranges::copy_if(part.operands, std::back_inserter(found), [&](Value operand) {
      return (is_elementwise(part.op) || part.op == Op::view) && count_of(program[operand].shape) == count &&
             std::ranges::count(found, operand) == 0;
    });
  }
  return false;
}

std::vector<Value> loaded_by(const Program& program, const Node& node) {
  const auto only_maps = [&](const Node& part) {
    const bool zeros =
        part.op == Op::pad && program[part.operands[1]].op == Op::constant && program[part.operands[1]].bits == 0;
    return part.op == Op::view || (zeros && node.op == Op::attention);
  };
  std::vector<Value> found;
  for (std::size_t index = 0; index < (node.op == Op::attention ? 3 : 2); ++index) {
    Value value = node.operands[index];
    while (only_maps(program[value])) {
      value = program[value].operands[0];
    }
    if (!is_prologue(program, node, index)) {
      found.push_back(value);
    }
  }
  return found;
}

} // namespace ingot::compiler

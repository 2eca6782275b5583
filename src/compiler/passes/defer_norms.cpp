// `(x * scale * gain) @ w`, where `scale` is an RMS norm's, becomes `((x * gain) @ w) * scale`. The kernel that makes x
// can then also make the left operand and short sums of the squares, and each tile of the matmul adds those up. So the
// norm needs no kernel. The left operand is rounded as often as before, but at another scale, which is safe only for a
// dtype with the range of float32.
#include <algorithm>

#include "compiler/ir/builder.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

constexpr std::int64_t kLongestRow = 8192;
constexpr int kLongestChain = 12;

bool has_wide_range(DType dtype) { return dtype == DType::bfloat16 || dtype == DType::float32; }

struct Norm {
  std::vector<Value> chain; ///< casts and products, from the one that applies the scale up to the left operand
  Value x = -1;
  Value scale = -1; ///< with one element for each row
  Value squares = -1;
};

class Finder {
public:
  explicit Finder(const Program& program) : program_(program), users_(program.users()), results_(program.results()) {}

  [[nodiscard]] std::optional<Norm> norm_of(const Node& matmul) const {
    const Value left = matmul.operands[0];
    const Value top = program_.holder(left);
    const Shape& shape = program_[left].shape;
    const std::int64_t depth = shape[2].constant().value_or(0);
    const bool fits = shape[0] == 1 && depth > kRun && depth <= kLongestRow && depth % kRun == 0;
    if (!fits || program_[top].shape.empty() || program_[top].shape.back() != depth || !is_reshape(left) ||
        !only_feeds_matmuls(top)) {
      return std::nullopt;
    }
    Norm norm;
    return find_scale(top, norm, kLongestChain) ? std::optional(norm) : std::nullopt;
  }

private:
  [[nodiscard]] bool is_reshape(Value value) const {
    const Node& node = program_[value];
    if (node.op != Op::view) {
      return true;
    }
    const Shape& from = program_[node.operands[0]].shape;
    return count_of(from) == count_of(node.shape) &&
           place_of(node.at, from) == place_of(variables_of(node.shape), node.shape);
  }

  static Index place_of(const Point& point, const Shape& shape) {
    return flatten(point, shape, row_major(shape.size()));
  }

  [[nodiscard]] bool is_result(Value value) const { return std::ranges::count(results_, value) != 0; }

  [[nodiscard]] bool only_feeds_matmuls(Value value) const {
    return !is_result(value) && std::ranges::all_of(users_[value], [&](Value user) {
      const Node& node = program_[user];
      return node.op == Op::view ? is_reshape(user) && only_feeds_matmuls(user)
                                 : node.op == Op::matmul && node.shape[0] == 1 && node.operands[1] != value;
    });
  }

  bool find_scale(Value value, Norm& norm, int steps) const {
    const Node& node = program_[value];
    const bool divides = node.op == Op::div || node.op == Op::quick_div;
    if (steps == 0 || !has_wide_range(node.dtype) || (node.op != Op::cast && node.op != Op::mul && !divides)) {
      return false;
    }
    for (std::size_t side = 0; side < (divides ? 1 : node.operands.size()); ++side) {
      const Value inner = node.operands[side];
      const bool alone =
          users_[inner].size() == 1 && !is_result(inner) && std::ranges::count(node.operands, inner) == 1;
      if ((node.op != Op::cast && is_scale(node.operands[1 - side], inner, norm)) ||
          (alone && find_scale(inner, norm, steps - 1))) {
        norm.chain.push_back(value);
        return true;
      }
    }
    return false;
  }

  bool is_scale(Value spread, Value x, Norm& norm) const {
    const Node& node = program_[spread];
    const Shape rows(node.shape.begin(), node.shape.end() - 1);
    if (node.op != Op::view ||
        place_of(node.at, program_[node.operands[0]].shape) != place_of(variables_of(rows), rows)) {
      return false;
    }
    norm = {.x = x, .scale = node.operands[0]};
    return count_of(program_[norm.scale].shape) == count_of(rows) &&
           follows_from_squares(norm.scale, norm, kLongestChain) && norm.squares >= 0;
  }

  bool follows_from_squares(Value value, Norm& norm, int steps) const {
    const Node& node = program_[value];
    if (node.op == Op::reduce) {
      const Node& squares = program_[norm.squares = node.operands[0]];
      return node.combine == Op::add && squares.op == Op::mul && squares.operands == std::vector{norm.x, norm.x} &&
             node.axes == std::vector{static_cast<int>(squares.shape.size()) - 1};
    }
    const bool passes = is_elementwise(node.op) || (node.op == Op::view && is_reshape(value));
    return node.op == Op::constant || (passes && steps > 0 && std::ranges::all_of(node.operands, [&](Value operand) {
                                         return follows_from_squares(operand, norm, steps - 1);
                                       }));
  }

  const Program& program_;
  std::vector<std::vector<Value>> users_;
  std::vector<Value> results_;
};

class Deferrer {
public:
  Deferrer(const Program& program, FewRows& few) : old_(program), finder_(program), few_(few), moved_(program.size()) {}

  Value rewrite(Builder& builder, Node node, Value old) {
    const std::optional<Norm> norm = node.op == Op::matmul ? finder_.norm_of(old_[old]) : std::nullopt;
    if (norm && has_few(node.shape[1])) {
      const Shape left = builder[node.operands[0]].shape;
      const Shape rows{left[0], left[1]};
      Value scale = by_row(builder, norm->scale, rows, sum_of(builder, moved_[norm->squares], left));
      if (const Op op = old_[norm->chain.front()].op; op != Op::mul) {
        scale = builder.elementwise(op, {builder.constant(rows, Scalar::of_real(builder[scale].dtype, 1)), scale});
      }
      node.operands[0] = builder.reshape(unscaled(builder, *norm), left);
      node.operands.push_back(scale);
    }
    return moved_[old] = builder.add(std::move(node));
  }

private:
  bool has_few(const Index& rows) {
    if (rows.interval().high <= kFewRows || rows.interval().low > kFewRows) {
      return rows.interval().high <= kFewRows;
    }
    if (std::ranges::count(few_.counts, rows) == 0) {
      few_.counts.push_back(rows);
    }
    return few_.assumed;
  }

  /// For one row, a matmul's tiles are too narrow to sum runs, and the whole row is short enough to read in each.
  static Value sum_of(Builder& builder, Value squares, const Shape& left) {
    if (left[1] == 1) {
      return builder.combine(Op::reduce, Op::add, builder.reshape(squares, left), {2});
    }
    const Shape runs{left[0], left[1], left[2].hint() / kRun};
    const Value parts = builder.add({.op = Op::reduce,
                                     .dtype = builder[squares].dtype,
                                     .shape = runs,
                                     .operands = {builder.reshape(squares, {runs[0], runs[1], runs[2], kRun})},
                                     .axes = {3},
                                     .combine = Op::add,
                                     .number = kRun});
    return builder.combine(Op::reduce, Op::add, parts, {2});
  }

  Value by_row(Builder& builder, Value old, const Shape& rows, Value sum) const {
    Node node = old_[old];
    if (node.op == Op::reduce || node.op == Op::view) {
      return node.op == Op::reduce ? sum : by_row(builder, node.operands[0], rows, sum);
    }
    node.shape = rows;
    for (Value& operand : node.operands) {
      operand = by_row(builder, operand, rows, sum);
    }
    return builder.add(std::move(node));
  }

  Value unscaled(Builder& builder, const Norm& norm) const {
    Value value = moved_[norm.x];
    for (std::size_t link = 1; link < norm.chain.size(); ++link) {
      Node node = old_[norm.chain[link]];
      for (Value& operand : node.operands) {
        operand = operand == norm.chain[link - 1] ? value : moved_[operand];
      }
      value = builder.add(std::move(node));
    }
    return value;
  }

  const Program& old_;
  Finder finder_;
  FewRows& few_;
  std::vector<Value> moved_;
};

} // namespace

void defer_norms(Program& program, FewRows& few) {
  Deferrer deferrer(program, few);
  program = pruned(rebuild(program, std::bind_front(&Deferrer::rewrite, &deferrer)).program);
}

} // namespace ingot::compiler

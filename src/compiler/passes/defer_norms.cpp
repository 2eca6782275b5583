// `(x * scale * gain) @ w`, where `scale` is an RMS norm's, becomes `((x * gain) @ w) * scale`. The kernel that makes x
// can then also make the left operand and short sums of the squares, and each tile of the matmul adds those up. So the
// norm needs no kernel. The left operand is rounded as often as before, but at another scale, which is safe only for a
// dtype with the range of float32.
//
// A layer norm adds `bias @ w - mean * scale * (gain @ w)` to that. The subtraction magnifies the operand's rounding by
// the row's mean over its deviation. Where that ratio is large, the tile sums the row again, centred and in float32.
#include <algorithm>
#include <limits>

#include "compiler/ir/builder.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/passes/find_norms.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

constexpr double kLargestRatio = 2;
// So much smaller, a row's squares overflow no sooner than those of its deviations do.
constexpr double kShrink = 1.0 / 4096;

/// Arithmetic on values of the shape [1, rows, columns], and on their sums, which are [1, rows].
struct Rows {
  Builder& builder;

  [[nodiscard]] Value of(Op op, const std::vector<Value>& operands) const { return builder.elementwise(op, operands); }
  [[nodiscard]] Value like(Value other, double number) const {
    return builder.constant(Shape(builder[other].shape), Scalar::of_real(builder[other].dtype, number));
  }
  [[nodiscard]] Value times(Value x, double factor) const { return of(Op::mul, {x, like(x, factor)}); }
  [[nodiscard]] Value cast(Value x, DType dtype) const {
    return builder.add({.op = Op::cast, .dtype = dtype, .shape = builder[x].shape, .operands = {x}});
  }
  /// The value's axes are these of the shape.
  [[nodiscard]] Value spread(Value x, const Shape& shape, const Order& axes) const {
    return builder.view(x, shape, sizes_along(variables_of(shape), axes));
  }
  /// Along the last axis. `number` is kRun or kInline.
  [[nodiscard]] Value sum(Value x, int number) const {
    const Shape shape(builder[x].shape.begin(), builder[x].shape.end() - 1);
    return builder.add({.op = Op::reduce,
                        .dtype = builder[x].dtype,
                        .shape = shape,
                        .operands = {x},
                        .axes = {static_cast<int>(shape.size())},
                        .combine = Op::add,
                        .number = number});
  }
  /// For one row, a matmul's tiles are too narrow to sum runs, and the whole row is short enough to read in each.
  [[nodiscard]] Value runs(Value x) const {
    const Shape shape = builder[x].shape;
    return shape[1] == 1 ? x : sum(builder.reshape(x, {1, shape[1], shape[2].hint() / kRun, kRun}), kRun);
  }

  /// The mean, and the sum of the squared deviations. Neither cancels, whatever the mean: a run's sums of bfloat16 are
  /// exact where they would, and the runs are taken relative to the first.
  [[nodiscard]] std::pair<Value, Value> moments(Value x) const {
    const Value small = times(x, kShrink);
    const Value sums = runs(small);
    const Shape parts = builder[sums].shape;
    const auto count = static_cast<double>(builder[x].shape[2].hint());
    const double run = count / static_cast<double>(parts[2].hint());
    const Value means = times(sums, 1 / run);
    const Shape rows{1, parts[1]};
    const Value first = builder.view(means, rows, {0, variables_of(rows)[1], 0});
    const Value apart = of(Op::sub, {means, spread(first, parts, {0, 1})});
    const Value within =
        run == 1 ? like(sums, 0) : of(Op::fma, {of(Op::neg, {sums}), means, runs(of(Op::mul, {small, small}))});
    const Value offset = times(sum(apart, kInline), run / count);
    const Value around_first = sum(of(Op::fma, {times(apart, run), apart, within}), kInline);
    const Value squares = of(Op::fma, {times(offset, -count), offset, around_first});
    const Value overflowed = like(squares, std::numeric_limits<double>::infinity());
    return {times(of(Op::add, {first, offset}), 1 / kShrink),
            of(Op::select, {of(Op::eq, {squares, squares}), times(squares, 1 / kShrink / kShrink), overflowed})};
  }
};

class Deferrer {
public:
  Deferrer(const Program& program, std::map<Value, Norm> norms)
      : old_(program), norms_(std::move(norms)), moved_(program.size()) {}

  Value rewrite(Builder& builder, Node node, Value old) {
    const auto own = norms_.find(old);
    const auto fed = node.op == Op::matmul ? norms_.find(old_.holder(old_[old].operands[0])) : norms_.end();
    if (own != norms_.end() && own->second.centred) {
      // Only a residual still reads it.
      const Layer layer = layer_of(builder, own->second);
      const Value result = with_weight(builder, layer.normed, Op::add, own->second.centred->bias);
      node.operands[0] = builder.reshape(result, node.shape);
    } else if (fed != norms_.end() && fed->second.centred) {
      return moved_[old] = after_layer_norm(builder, std::move(node), fed->second);
    } else if (fed != norms_.end()) {
      after_rms_norm(builder, node, fed->second);
    }
    return moved_[old] = builder.add(std::move(node));
  }

private:
  struct Layer {
    Value input;
    Value mean;
    Value scale;
    Value normed; ///< with the gain, and without the bias
  };

  void after_rms_norm(Builder& builder, Node& matmul, const Norm& norm) const {
    const Rows rows{builder};
    const Shape left = builder[matmul.operands[0]].shape;
    Value scale =
        by_row(builder, norm.scale, rows.sum(rows.runs(builder.reshape(moved_[norm.squares], left)), kInline));
    if (const Op op = old_[norm.chain.front()].op; op != Op::mul) {
      scale = rows.of(op, {rows.like(scale, 1), scale});
    }
    matmul.operands[0] = builder.reshape(unscaled(builder, norm), left);
    matmul.operands.push_back(scale);
  }

  Value with_weight(Builder& builder, Value x, Op op, std::optional<Value> weight) const {
    return weight ? builder.elementwise(op, {x, Rows{builder}.spread(moved_[*weight], Shape(builder[x].shape), {2})})
                  : x;
  }

  Layer layer_of(Builder& builder, const Norm& norm) const {
    const Rows rows{builder};
    const Shape& given = old_[norm.x].shape;
    const Shape shape{1, count_of({given.begin(), given.end() - 1}), given.back()};
    const Value input = builder.reshape(moved_[norm.centred->input], shape);
    const auto [mean, squares] = rows.moments(input);
    const Value scale = by_row(builder, norm.scale, squares);
    const Value centred = rows.of(Op::sub, {input, rows.spread(mean, shape, {0, 1})});
    const Value scaled = rows.of(Op::mul, {centred, rows.spread(scale, shape, {0, 1})});
    return {input, mean, scale, with_weight(builder, scaled, Op::mul, norm.centred->gain)};
  }

  Value after_layer_norm(Builder& builder, Node matmul, const Norm& norm) const {
    const Rows rows{builder};
    const Layer layer = layer_of(builder, norm);
    const Shape shape = matmul.shape;
    const Value right = rows.cast(matmul.operands[1], DType::float32);
    const Shape weights = builder[right].shape;
    const auto by_column = [&](std::optional<Value> vector) {
      const Value terms = vector ? rows.of(Op::mul, {right, rows.spread(moved_[*vector], weights, {1})}) : right;
      return rows.spread(builder.combine(Op::reduce, Op::add, terms, {1}), shape, {0, 2});
    };
    matmul.operands[0] = rows.cast(with_weight(builder, layer.input, Op::mul, norm.centred->gain), DType::bfloat16);
    matmul.operands.push_back(layer.scale);
    const Value ratio = rows.of(Op::mul, {layer.mean, layer.scale});
    const Value quick = rows.of(Op::fma, {rows.spread(rows.of(Op::neg, {ratio}), shape, {0, 1}),
                                          by_column(norm.centred->gain), builder.add(std::move(matmul))});

    const Shape terms{1, shape[1], shape[2], weights[1]};
    const Value careful = rows.sum(
        rows.of(Op::mul, {rows.spread(layer.normed, terms, {0, 1, 3}), rows.spread(right, terms, {0, 3, 2})}), kInline);
    const Value cancels = rows.of(Op::lt, {rows.like(ratio, kLargestRatio), rows.of(Op::abs, {ratio})});
    const Value result = rows.of(Op::select, {rows.spread(cancels, shape, {0, 1}), careful, quick});
    return norm.centred->bias ? rows.of(Op::add, {result, by_column(norm.centred->bias)}) : result;
  }

  /// A value that followed from the old sum of each row's squares.
  Value by_row(Builder& builder, Value old, Value sum) const {
    Node node = old_[old];
    if (node.op == Op::reduce || node.op == Op::view) {
      return node.op == Op::reduce ? sum : by_row(builder, node.operands[0], sum);
    }
    node.shape = builder[sum].shape;
    for (Value& operand : node.operands) {
      operand = by_row(builder, operand, sum);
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
  std::map<Value, Norm> norms_;
  std::vector<Value> moved_;
};

bool has_few(const Shape& shape, bool centred, FewRows& few) {
  const int most = centred ? kFewCentredRows : kFewRows;
  const Index rows = count_of({shape.begin(), shape.end() - 1});
  if (rows.interval().high <= most || rows.interval().low > most) {
    return rows.interval().high <= most;
  }
  few.counts.emplace(rows, most);
  return few.assumed != 0 && most >= few.assumed;
}

} // namespace

void defer_norms(Program& program, FewRows& few) {
  std::map<Value, Norm> norms = find_norms(program);
  std::erase_if(norms, [&](const auto& found) {
    return !has_few(program[found.first].shape, found.second.centred.has_value(), few);
  });
  for (const auto& [result, norm] : norms) {
    if (norm.centred) {
      // The sums of its runs are exact only if it is rounded.
      Node& input = program.nodes[program.holder(program[norm.centred->input].operands[0])];
      input.exact = input.exact || input.op == Op::cast;
    }
  }
  Deferrer deferrer(program, std::move(norms));
  program = pruned(rebuild(program, std::bind_front(&Deferrer::rewrite, &deferrer)).program);
}

} // namespace ingot::compiler

#include "compiler/passes/find_norms.hpp"

#include <algorithm>

#include "compiler/ir/heavy.hpp"
#include "compiler/ir/layout.hpp"
#include "compiler/ir/scalar.hpp"

namespace ingot::compiler {
namespace {

constexpr std::int64_t kLongestRow = 8192;
// Each tile of a layer norm's matmuls reads twice as many sums, which beyond this would cost what its kernel does.
constexpr std::int64_t kLongestCentredRow = 1024;
// Beside a smaller one, squares could matter that underflow in a deferred layer norm.
constexpr double kLeastEpsilon = 1e-20;
constexpr int kLongestChain = 12;

bool has_wide_range(DType dtype) { return dtype == DType::bfloat16 || dtype == DType::float32; }

class Finder {
public:
  explicit Finder(const Program& program) : program_(program), users_(program.users()), results_(program.results()) {}

  [[nodiscard]] std::optional<Norm> norm_of(const Node& matmul) const {
    const Value left = matmul.operands[0];
    const Value top = program_.holder(left);
    const Shape& shape = program_[left].shape;
    const std::int64_t depth = shape[2].constant().value_or(0);
    const bool fits = shape[0] == 1 && depth > kRun && depth <= kLongestRow && depth % kRun == 0;
    if (!fits || program_[top].shape.empty() || program_[top].shape.back() != depth || !is_reshape(left)) {
      return std::nullopt;
    }
    if (const std::optional<Norm> found = layer_norm(top); found && only_feeds_matmuls(top, top, true)) {
      return found;
    }
    Norm norm;
    return only_feeds_matmuls(top, top, false) && find_scale(top, norm, kLongestChain) ? std::optional(norm)
                                                                                       : std::nullopt;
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

  /// A layer norm needs sums of the right operands, which must be weights. It may also be a later matmul's residual.
  [[nodiscard]] bool only_feeds_matmuls(Value value, Value top, bool centred) const {
    return !is_result(value) && std::ranges::all_of(users_[value], [&](Value user) {
      const Node& node = program_[user];
      if (node.op == Op::matmul) {
        const Node& right = program_[program_.holder(node.operands[1])];
        return node.shape[0] == 1 && node.operands[1] != value && program_.holder(value) == top &&
               program_[value].shape.back() == program_[top].shape.back() &&
               (!centred || (right.op == Op::input && !right.text.empty()));
      }
      const bool passes = node.op == Op::view ? is_reshape(user) : centred && node.op == Op::cast;
      return passes ? only_feeds_matmuls(user, top, centred)
                    : centred && is_elementwise(node.op) && is_epilogue(program_, user, top);
    });
  }

  [[nodiscard]] bool sums_rows(const Node& node) const {
    return node.op == Op::reduce && node.combine == Op::add &&
           node.axes == std::vector{static_cast<int>(node.shape.size())};
  }

  /// The value with one element for each row, if this one repeats that along its rows.
  [[nodiscard]] std::optional<Value> by_row(Value spread) const {
    const Node& node = program_[spread];
    if (node.op != Op::view) {
      return std::nullopt;
    }
    const Shape rows(node.shape.begin(), node.shape.end() - 1);
    const Shape& from = program_[node.operands[0]].shape;
    const bool repeats =
        count_of(from) == count_of(rows) && place_of(node.at, from) == place_of(variables_of(rows), rows);
    return repeats ? std::optional(node.operands[0]) : std::nullopt;
  }

  [[nodiscard]] bool follows_from_weights(Value value, int steps) const {
    const Node& node = program_[value];
    const auto follows = [&](Value operand) { return follows_from_weights(operand, steps - 1); };
    return node.op == Op::input
               ? !node.text.empty()
               : node.op == Op::constant || (steps > 0 && (is_elementwise(node.op) || node.op == Op::view) &&
                                             std::ranges::all_of(node.operands, follows));
  }

  /// If the value is `op` of another and a weight for each column, it becomes that other.
  std::optional<Value> take_weight(Value& value, Op op) const {
    const Node& node = program_[value];
    if (node.op != op) {
      return std::nullopt;
    }
    const Node& spread = program_[node.operands[1]];
    const bool repeats = spread.op == Op::view && program_[spread.operands[0]].shape == Shape{node.shape.back()} &&
                         spread.at[0] == variables_of(node.shape).back();
    if (!repeats || !follows_from_weights(spread.operands[0], kLongestChain)) {
      return std::nullopt;
    }
    value = node.operands[0];
    return spread.operands[0];
  }

  [[nodiscard]] bool is_mean(Value spread, Value of) const {
    const std::optional<Value> mean = by_row(spread);
    if (!mean || program_[*mean].op != Op::div) {
      return false;
    }
    const Node& sum = program_[program_.holder(program_[*mean].operands[0])];
    const Node& count = program_[program_[*mean].operands[1]];
    return sums_rows(sum) && sum.operands[0] == of && is_reshape(program_[*mean].operands[0]) &&
           count.op == Op::constant &&
           Scalar{count.dtype, count.bits}.real() == static_cast<double>(program_[of].shape.back().hint());
  }

  [[nodiscard]] bool has_epsilon(Value scale) const {
    const Node& sum = program_[program_[scale].operands.front()];
    if (sum.op != Op::add) {
      return false;
    }
    const Node& epsilon = program_[sum.operands[1]];
    return epsilon.op == Op::constant && Scalar{epsilon.dtype, epsilon.bits}.real() >= kLeastEpsilon;
  }

  /// Of bfloat16 that a matmul makes. Otherwise its sums would need a kernel as the norm does, or not be exact.
  [[nodiscard]] std::optional<Norm> layer_norm(Value top) const {
    if (program_[top].op != Op::cast || program_[top].dtype != DType::bfloat16 ||
        program_[top].shape.back().hint() > kLongestCentredRow) {
      return std::nullopt;
    }
    Value value = program_[top].operands[0];
    const std::optional<Value> bias = take_weight(value, Op::add);
    const std::optional<Value> gain = take_weight(value, Op::mul);
    const Node& scaled = program_[value];
    Norm norm;
    if (scaled.op != Op::mul || scaled.dtype != DType::float32 ||
        !is_scale(scaled.operands[1], scaled.operands[0], norm)) {
      return std::nullopt;
    }
    const Node& centred = program_[norm.x];
    if (!has_epsilon(norm.scale) || centred.op != Op::sub || !is_mean(centred.operands[1], centred.operands[0])) {
      return std::nullopt;
    }
    const Node& input = program_[centred.operands[0]];
    if (input.op != Op::cast || program_[input.operands[0]].dtype != DType::bfloat16 ||
        !is_epilogue(program_, input.operands[0])) {
      return std::nullopt;
    }
    norm.centred = {centred.operands[0], gain, bias};
    return norm;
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
    const std::optional<Value> scale = by_row(spread);
    if (scale) {
      norm = {.x = x, .scale = *scale};
    }
    return scale && follows_from_squares(*scale, norm, kLongestChain) && norm.squares >= 0;
  }

  bool follows_from_squares(Value value, Norm& norm, int steps) const {
    const Node& node = program_[value];
    if (node.op == Op::reduce) {
      const Node& squares = program_[norm.squares = node.operands[0]];
      return sums_rows(node) && squares.op == Op::mul && squares.operands == std::vector{norm.x, norm.x};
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

} // namespace

std::map<Value, Norm> find_norms(const Program& program) {
  const Finder finder(program);
  std::map<Value, Norm> found;
  for (const Node& node : program.nodes) {
    if (std::optional<Norm> norm = node.op == Op::matmul ? finder.norm_of(node) : std::nullopt) {
      found.emplace(program.holder(node.operands[0]), *std::move(norm));
    }
  }
  return found;
}

} // namespace ingot::compiler

// What a matmul, a convolution and attention mean. This shares no index arithmetic with their kernels.
#include <cmath>

#include "compiler/ir/heavy.hpp"
#include "compiler/ir/tensor.hpp"

namespace ingot::compiler {
namespace {

using Operands = std::span<const Tensor* const>;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

double matmul_at(const Tensor& a, const Tensor& b, const Numbers& point) {
  long double sum = 0;
  for (std::int64_t k = 0; k < a.sizes[2]; ++k) {
    sum += a[{point[0], point[1], k}].real() * b[{point[0], k, point[2]}].real();
  }
  return static_cast<double>(sum);
}

double convolution_at(const Node& node, const Tensor& x, const Tensor& w, const Numbers& point) {
  const std::size_t rank = point.size() - 3;
  long double sum = 0;
  each_point({w.sizes.begin() + 2, w.sizes.end()}, [&](const Numbers& term) {
    Numbers from = point;
    from.back() = term.back();
    bool exists = true;
    for (std::size_t axis = 0; axis < rank; ++axis) {
      const auto [stride, padding, dilation] = window_of(node, axis);
      const std::int64_t shift = term[axis] * dilation - padding;
      const std::int64_t own = point[axis + 1];
      from[axis + 1] = node.number == 0 ? own * stride + shift : (own - shift) / stride;
      exists = exists && (node.number == 0 || (own - shift) % stride == 0) && from[axis + 1] >= 0 &&
               from[axis + 1] < x.sizes[axis + 1];
    }
    Numbers filter{point[rank + 1], point[rank + 2]};
    filter.insert(filter.end(), term.begin(), term.end());
    sum += (exists ? x[from].real() : 0) * w[filter].real();
  });
  return static_cast<double>(sum);
}

double score_at(const Tensor& q, const Tensor& k, const Numbers& point) {
  const std::int64_t shared = point[1] / (q.sizes[1] / k.sizes[1]);
  double sum = 0;
  for (std::int64_t d = 0; d < q.sizes[3]; ++d) {
    sum += q[{point[0], point[1], point[2], d}].real() * k[{point[0], shared, point[3], d}].real();
  }
  return sum;
}

std::vector<double> scores_of(const Node& node, const Numbers& diagonal, Operands operands, const Numbers& row) {
  const Tensor& q = *operands[0];
  const Tensor& k = *operands[1];
  std::vector<double> scores;
  for (std::int64_t key = 0; key < k.sizes[2] && (diagonal.empty() || key <= row[2] + diagonal[0]); ++key) {
    const Numbers point{row[0], row[1], row[2], key};
    double score = scale_of(node) * (is_rescored(node) ? (*operands[4])[point].real() : score_at(q, k, point));
    if (operands.size() > 3) {
      const Scalar mask = (*operands[3])[point];
      score = mask.dtype != DType::boolean ? score + mask.real() : mask.bits != 0 ? score : kHidden;
    }
    scores.push_back(score);
  }
  return scores;
}

void attend(const Node& node, const Numbers& diagonal, Operands operands, const Numbers& row, Tensor& out) {
  const Tensor& v = *operands[2];
  std::vector<double> weights = scores_of(node, diagonal, operands, row);
  double largest = kHidden;
  double total = 0;
  for (const double score : weights) {
    largest = std::fmax(largest, score);
  }
  for (double& weight : weights) {
    total += weight = std::exp(weight - (largest == kHidden ? 0 : largest));
  }
  if (is_by_row(node)) {
    out.set({row[0], row[2], row[1]}, Scalar::of_real(out.dtype, node.number == kLargest ? largest : total));
    return;
  }
  for (std::int64_t d = 0; d < v.sizes[3]; ++d) {
    double sum = 0;
    for (std::int64_t key = 0; key < std::ssize(weights); ++key) {
      const bool drops = operands.size() > 4 && !is_rescored(node);
      const double factor = drops ? (*operands[4])[{row[0], row[1], row[2], key}].real() : 1;
      sum += weights[key] * factor * v[{row[0], row[1] / (operands[0]->sizes[1] / v.sizes[1]), key, d}].real();
    }
    out.set({row[0], row[2], row[1], d}, Scalar::of_real(out.dtype, total == 0 ? sum : sum / total));
  }
}

} // namespace

void interpret_heavy(const Node& node, const Numbers& at, Operands operands, Tensor& out) {
  const Tensor& a = *operands[0];
  const Tensor& b = *operands[1];
  if (node.op == Op::attention) {
    each_point({a.sizes.begin(), a.sizes.end() - 1}, [&](const Numbers& row) { attend(node, at, operands, row, out); });
    return;
  }
  if (node.op == Op::scores) {
    out.each([&](const Numbers& point) { out.set(point, Scalar::of_real(out.dtype, score_at(a, b, point))); });
    return;
  }
  out.each([&](const Numbers& point) {
    const double sum = node.op == Op::matmul ? matmul_at(a, b, point) : convolution_at(node, a, b, point);
    const double factor = operands.size() > 2 ? (*operands[2])[{point[0], point[1]}].real() : 1;
    out.set(point, Scalar::of_real(out.dtype, sum * factor));
  });
}

} // namespace ingot::compiler

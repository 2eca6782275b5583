#include "library/cudnn_graph.hpp"

#include <bit>
#include <limits>

namespace ingot::library::dnn {
namespace {

using Sizes = std::array<std::int64_t, 5>;

struct Tensor {
  const Descriptor* descriptor;
  Sizes sizes;
};

class Builder {
public:
  Builder(const Api& api, const CudnnShape& shape)
      : api_(api), shape_(shape), type_(shape.dtype == DType::float32    ? kFloat
                                        : shape.dtype == DType::bfloat16 ? kBFloat16
                                                                         : kHalf) {}

  /// cuDNN picks its fused kernel by the pattern of the operations, so their order and types are not free.
  void attention() {
    CudnnTensor turned = shape_.tensors[1];
    std::swap(turned.sizes[2], turned.sizes[3]);
    std::swap(turned.strides[2], turned.strides[3]);
    const Tensor q = given(0);
    const Sizes all{q.sizes[0], q.sizes[1], q.sizes[2], turned.sizes[3]};
    const Sizes rows{all[0], all[1], all[2], 1};

    Tensor score = matmul(q, tensor(turned, type_, 2), inner(all));
    score = map(kMul, {score, constant(std::bit_cast<float>(shape_.scale))}, inner(all));
    if (shape_.causal) {
      const Tensor row = map(kIndex, {score}, inner(all, kInt32), kFloat, 2);
      const Tensor column = map(kIndex, {score}, inner(all, kInt32), kFloat, 3);
      const Tensor seen = map(kAtLeast, {row, column}, inner(all, kBoolean), kBoolean);
      score = map(kSelect, {score, constant(-std::numeric_limits<float>::infinity()), seen}, inner(all));
    }
    const Tensor top = reduce(kMax, score, inner(rows));
    const Tensor weight = map(kExp, {map(kSub, {score, top}, inner(all))}, inner(all));
    const Tensor total = reduce(kSum, weight, inner(rows));
    map(kAdd, {top, map(kLog, {total}, inner(rows))}, inner(rows));
    matmul(map(kDiv, {weight, total}, inner(all, type_)), given(2), given(3));
  }

  void convolution() {
    const std::size_t axes = shape_.rank - 2;
    const Descriptor& settings = finish(make(kConvolution)
                                            .set(kConvolutionType, kTypeDataType, kFloat)
                                            .set(kConvolutionMode, kTypeConvolutionMode, kCrossCorrelation)
                                            .set(kConvolutionAxes, kTypeInt64, static_cast<std::int64_t>(axes))
                                            .set(kConvolutionStrides, std::span(shape_.stride).first(axes))
                                            .set(kConvolutionPadBefore, std::span(shape_.padding).first(axes))
                                            .set(kConvolutionPadAfter, std::span(shape_.padding).first(axes))
                                            .set(kConvolutionDilations, std::span(shape_.dilation).first(axes)));
    const bool bias = shape_.tensors[2].sizes[0] != 0;
    const Tensor sum = bias ? tensor(shape_.tensors[3], kFloat, ++last_id_, kTensorVirtual) : given(3);
    const Tensor in = given(0);
    const Tensor filter = given(1);
    add(make(kConvolutionOp)
            .set(kConvolutionOpSettings, settings)
            .set(kConvolutionOpIn, *in.descriptor)
            .set(kConvolutionOpFilter, *filter.descriptor)
            .set(kConvolutionOpOut, *sum.descriptor)
            .set(kConvolutionOpAlpha, kTypeFloat, 1.0F)
            .set(kConvolutionOpBeta, kTypeFloat, 0.0F));
    if (bias) {
      map(kAdd, {sum, given(2)}, given(3));
    }
  }

  std::optional<Operations> result() && { return accepted_ ? std::optional(std::move(made_)) : std::nullopt; }

private:
  Descriptor& make(int kind) { return made_.owned.emplace_back(api_, kind); }

  const Descriptor& finish(Descriptor& descriptor) {
    accepted_ = accepted_ && descriptor.finalize();
    return descriptor;
  }

  void add(Descriptor& op) { made_.ops.push_back(finish(op).get()); }

  Tensor tensor(const CudnnTensor& layout, int type, std::int64_t id, std::optional<int> flag = std::nullopt) {
    Descriptor& made = make(kTensor)
                           .set(kTensorType, kTypeDataType, type)
                           .set(kTensorSizes, std::span(layout.sizes).first(shape_.rank))
                           .set(kTensorStrides, std::span(layout.strides).first(shape_.rank))
                           .set(kTensorId, kTypeInt64, id)
                           .set(kTensorAlignment, kTypeInt64, layout.alignment);
    return {&finish(flag ? made.set(*flag, kTypeBoolean, true) : made), layout.sizes};
  }

  Tensor given(std::size_t index) { return tensor(shape_.tensors[index], type_, static_cast<std::int64_t>(index) + 1); }

  /// One that never reaches memory.
  Tensor inner(const Sizes& sizes, int type = kFloat) {
    const Sizes strides{sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};
    return tensor({sizes, strides, 16}, type, ++last_id_, kTensorVirtual);
  }

  Tensor constant(float value) {
    made_.constants.push_back({++last_id_, value});
    return tensor({{1, 1, 1, 1, 1}, {1, 1, 1, 1, 1}, 16}, kFloat, last_id_, kTensorByValue);
  }

  Tensor map(int mode, std::initializer_list<Tensor> inputs, const Tensor& out, int type = kFloat,
             std::optional<std::int64_t> axis = std::nullopt) {
    Descriptor& settings =
        make(kPointwise).set(kPointwiseMode, kTypePointwiseMode, mode).set(kPointwiseType, kTypeDataType, type);
    finish(axis ? settings.set(kPointwiseAxis, kTypeInt64, *axis) : settings);
    Descriptor& op = make(kPointwiseOp).set(kPointwiseOpSettings, settings).set(kPointwiseOpOut, *out.descriptor);
    constexpr std::array kPlaces{kPointwiseOpFirst, kPointwiseOpSecond, kPointwiseOpThird};
    for (std::size_t place = 0; const Tensor& input : inputs) {
      op.set(kPlaces.at(place++), *input.descriptor);
    }
    add(op);
    return out;
  }

  Tensor reduce(int mode, const Tensor& in, const Tensor& out) {
    const Descriptor& settings =
        finish(make(kReduction).set(kReductionMode, kTypeReduction, mode).set(kReductionType, kTypeDataType, kFloat));
    add(make(kReductionOp)
            .set(kReductionOpSettings, settings)
            .set(kReductionOpIn, *in.descriptor)
            .set(kReductionOpOut, *out.descriptor));
    return out;
  }

  Tensor matmul(const Tensor& a, const Tensor& b, const Tensor& out) {
    const Descriptor& settings = finish(make(kMatmul).set(kMatmulType, kTypeDataType, kFloat));
    add(make(kMatmulOp)
            .set(kMatmulOpSettings, settings)
            .set(kMatmulOpA, *a.descriptor)
            .set(kMatmulOpB, *b.descriptor)
            .set(kMatmulOpOut, *out.descriptor));
    return out;
  }

  const Api& api_;
  const CudnnShape& shape_;
  int type_;
  Operations made_;
  std::int64_t last_id_ = kCudnnTensors;
  bool accepted_ = true;
};

} // namespace

std::optional<Operations> describe(const Api& api, const CudnnShape& shape) {
  Builder builder(api, shape);
  if (shape.kind == CudnnCall::Kind::attention) {
    builder.attention();
  } else {
    builder.convolution();
  }
  return std::move(builder).result();
}

} // namespace ingot::library::dnn

#include <bit>
#include <cmath>

#include "library/cudnn_api.hpp"
#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

using Floats = std::vector<float>;
using Halves = std::vector<std::uint16_t>;

std::string view(VariantBuilder& v, int operand, const std::vector<E>& sizes, const std::vector<E>& strides) {
  return concat("{'operand': ", operand, ", 'sizes': ", v.ids(sizes), ", 'strides': ", v.ids(strides), "}");
}

/// One call on three flat inputs, and a copy after it so that there is a graph to build.
void add_call(VariantBuilder& v, const std::vector<Ref>& inputs, const E& count, const std::string& call) {
  const Ref result = v.temp(count);
  v.add(
      v.step("launch",
             {v.operand(inputs[0], "r"), v.operand(inputs[1], "r"), v.operand(inputs[2], "r"), v.operand(result, "w")},
             "'alternatives': [{'library': 'cudnn', " + call + "}]"));
  v.add(v.copy(v.output({count}, "bfloat16"), result, count * 2));
}

class Cudnn : public Gpu {
protected:
  void SetUp() override {
    Gpu::SetUp();
    if (!IsSkipped() && library::dnn::api() == nullptr) {
      GTEST_SKIP() << "needs cuDNN";
    }
  }

  /// Adds an input of quarters, which bfloat16 holds exactly.
  Floats draw(const Sizes& sizes) {
    Floats values(sizes[0] * (sizes.size() == 2 ? sizes[1] : 1));
    std::ranges::generate(values, [&] { return (static_cast<float>(engine() % 9) - 4) / 4; });
    Halves halves(values.size());
    std::ranges::transform(values, halves.begin(), [](float x) { return std::bit_cast<std::uint32_t>(x) >> 16; });
    inputs.push_back(kept.emplace_back(device, halves, sizes, bfloat16));
    return values;
  }

  void expect_result(const Model& model, const Floats& expected) {
    const Halves got = to_host<std::uint16_t>(call(model, std::exchange(inputs, {})).tensor(0));
    ASSERT_EQ(got.size(), expected.size());
    for (std::size_t i = 0; i < got.size(); ++i) {
      ASSERT_NEAR(std::bit_cast<float>(std::uint32_t{got[i]} << 16), expected[i], 0.01 * (1 + std::abs(expected[i])));
    }
  }

  std::deque<Tensor> kept;
  std::vector<ingot_value> inputs;
};

constexpr int kWidth = 16;

/// Two query heads share one of keys. Each tensor is [position, head, channel].
Floats attend(const Floats& q, const Floats& k, const Floats& v, int length, bool causal) {
  Floats out(q.size());
  for (int row = 0; row < 2 * length; ++row) {
    Floats weights(causal ? (row / 2) + 1 : length);
    float total = 0;
    for (int key = 0; key < std::ssize(weights); ++key) {
      for (int d = 0; d < kWidth; ++d) {
        weights[key] += 0.5F * q[(row * kWidth) + d] * k[(key * kWidth) + d];
      }
      total += weights[key] = std::exp(weights[key]);
    }
    for (int i = 0; i < std::ssize(weights) * kWidth; ++i) {
      out[(row * kWidth) + (i % kWidth)] += weights[i / kWidth] / total * v[i];
    }
  }
  return out;
}

TEST_F(Cudnn, AttendsInsideAndOutsideGraphs) {
  for (const bool causal : {false, true}) {
    VariantBuilder v;
    const E n = v.size("n", 0, 0);
    const std::string type = "'dtype': 'bfloat16'";
    const auto heads = [&](int operand, int count) {
      return view(v, operand, {1, count, n, kWidth}, {n * (count * kWidth), kWidth, count * kWidth, 1});
    };
    add_call(
        v, {v.input({n, 2 * kWidth}, type), v.input({n, kWidth}, type), v.input({n, kWidth}, type)}, n * (2 * kWidth),
        concat("'call': 'attention', 'params': {", type, ", 'scale': 0.5, 'causal': ", causal ? "true" : "false",
               ", 'q': ", heads(0, 2), ", 'k': ", heads(1, 1), ", 'v': ", heads(2, 1), ", 'out': ", heads(3, 2), "}"));
    for (const std::uint64_t no_graphs : {0, 1}) {
      const Model model = load(v, {.no_graphs = no_graphs});
      for (const int length : {5, 5, 9}) {
        const Floats query = draw({length, 2L * kWidth});
        const Floats keys = draw({length, kWidth});
        const Floats values = draw({length, kWidth});
        expect_result(model, attend(query, keys, values, length, causal));
      }
    }
  }
}

TEST_F(Cudnn, ConvolvesWithABias) {
  // Channels last: 8 channels of 5 x 4, filters of 3 x 2, a stride of (2, 1) and a padding of (1, 0).
  VariantBuilder v;
  const std::string type = "'dtype': 'bfloat16'";
  add_call(v, {v.input({160}, type), v.input({384}, type), v.input({8}, type)}, 72,
           concat("'call': 'convolution', 'params': {", type,
                  ", 'stride': [2, 1], 'padding': [1, 0], 'dilation': [1, 1], 'x': ",
                  view(v, 0, {1, 8, 5, 4}, {160, 1, 32, 8}), ", 'w': ", view(v, 1, {8, 8, 3, 2}, {48, 1, 16, 8}),
                  ", 'bias': ", view(v, 2, {1, 8, 1, 1}, {8, 1, 8, 8}),
                  ", 'out': ", view(v, 3, {1, 8, 3, 3}, {72, 1, 24, 8}), "}"));
  const Floats x = draw({160});
  const Floats w = draw({384});
  const Floats bias = draw({8});
  Floats expected(72);
  for (int i = 0; i < 72; ++i) {
    expected[i] = bias[i % 8];
    for (int tap = 0; tap < 48; ++tap) {
      const int row = (i / 24 * 2) - 1 + (tap / 16);
      const int column = (i / 8 % 3) + (tap / 8 % 2);
      expected[i] += row >= 0 && row < 5 ? x[(row * 32) + (column * 8) + (tap % 8)] * w[(i % 8 * 48) + tap] : 0;
    }
  }
  expect_result(load(v), expected);
}

VariantBuilder attention_or_kernel(std::int64_t length, std::int64_t stride) {
  VariantBuilder v;
  const Ref a = v.input({16});
  const auto tensor = [&](int operand) { return view(v, operand, {1, 1, length, 8}, {8, 8, stride, 1}); };
  const std::string attention =
      concat("{'library': 'cudnn', 'call': 'attention', 'params': {'dtype': 'bfloat16', 'scale': 1, 'q': ", tensor(1),
             ", 'k': ", tensor(2), ", 'v': ", tensor(2), ", 'out': ", tensor(0), "}}");
  v.add(v.launch(v.output({16}), a, a, {attention, v.combine_call(16, 1, 2, 0)}));
  return v;
}

TEST_P(Conformance, FallsBackWhereCudnnCannotTakeATensor) {
  const Ints values = random(16);
  EXPECT_EQ(ints(call(load(attention_or_kernel(2, 0)), {Tensor(device, values)})), combined(values, 2, values));
}

TEST_P(Conformance, RefusesACudnnTensorThatLeavesItsBuffer) {
  EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {"80 bytes", "64"}, [&] { load(attention_or_kernel(5, 8)); }));
}

} // namespace
} // namespace ingot::test

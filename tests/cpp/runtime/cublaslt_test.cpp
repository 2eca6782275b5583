#include <dlfcn.h>

#include <atomic>

#include "library/cublaslt_api.hpp"
#include "runtime/captured.hpp"

namespace ingot::test {
namespace {

using Floats = std::vector<float>;
constexpr int kN = 24;
constexpr int kK = 40;

struct Form {
  int batch;
  bool transposed_a;
  bool transposed_b;
  bool transposed_out;
  bool extras; ///< c, a bias and relu
};

/// Two products side by side, so that a graph runs them at once, and copies that take the second to an output.
VariantBuilder products(const Form& form, int copies = 1) {
  VariantBuilder v;
  const E m = v.size("m", 0, 0);
  const std::string floats = "'dtype': 'float32'";
  const Ref a = v.input({m, form.batch * kK}, floats);
  const Ref b = v.input({form.batch * kK * kN}, floats);
  const Ref c = v.input({m * form.batch * kN}, floats);
  const Ref bias = v.input({kN}, floats);
  const auto matrix = [&](int operand, const E& rows, const E& columns, bool transposed) {
    return concat("{'operand': ", operand,
                  ", 'strides': ", v.ids({rows * columns, transposed ? 1 : columns, transposed ? rows : 1}), "}");
  };
  const std::string params =
      concat("'batch': ", v.id(form.batch), ", 'm': ", v.id(m), ", 'n': ", v.id(kN), ", 'k': ", v.id(kK),
             ", 'dtype': 'float32', 'tf32': false, 'alpha': 2.0, 'beta': ", form.extras ? 3 : 0,
             ", 'a': ", matrix(1, m, kK, form.transposed_a), ", 'b': ", matrix(2, kK, kN, form.transposed_b),
             ", 'out': ", matrix(0, m, kN, form.transposed_out),
             form.extras ? ", 'bias': 4, 'activation': 'relu', 'c': " + matrix(3, m, kN, form.transposed_out) : "");
  const E count = m * form.batch * kN;
  const Ref second = v.temp(count);
  for (const Ref& out : {v.output({count}, "float32"), second}) {
    v.add(v.step("launch",
                 {v.operand(out, "w"), v.operand(a, "r"), v.operand(b, "r"), v.operand(c, "r"), v.operand(bias, "r")},
                 "'alternatives': [{'library': 'cublaslt', 'call': 'matmul', 'params': {" + params + "}}]"));
  }
  Ref last = second;
  for (int i = 1; i <= copies; ++i) {
    const Ref next = i == copies ? v.output({count}, "float32") : v.temp(count);
    v.add(v.copy(next, std::exchange(last, next), count * 4));
  }
  return v;
}

Floats reference(const Form& form, int m, const std::vector<Floats>& inputs) {
  Floats out(inputs[2].size());
  for (int i = 0; i < form.batch * m * kN; ++i) {
    const int batch = i / (m * kN);
    const int row = i / kN % m;
    const int column = i % kN;
    float sum = 0;
    for (int k = 0; k < kK; ++k) {
      sum += inputs[0][(batch * m * kK) + (form.transposed_a ? (k * m) + row : (row * kK) + k)] *
             inputs[1][(batch * kK * kN) + (form.transposed_b ? (column * kK) + k : (k * kN) + column)];
    }
    const int at = form.transposed_out ? (batch * m * kN) + (column * m) + row : i;
    out[at] = form.extras ? std::max((2 * sum) + (3 * inputs[2][at]) + inputs[3][column], 0.0F) : 2 * sum;
  }
  return out;
}

class CublasLt : public Gpu {
protected:
  void SetUp() override {
    Gpu::SetUp();
    if (!IsSkipped() && library::lt::api() == nullptr) {
      GTEST_SKIP() << "needs cuBLASLt";
    }
  }

  /// The inputs are small whole numbers, so every order of summation gives the same floats.
  void check_product(const Model& model, const Form& form, int m) {
    std::vector<Floats> values;
    std::vector<ingot_value> inputs;
    for (const Sizes& sizes : {Sizes{m, form.batch * kK}, {form.batch * kK * kN}, {m * form.batch * kN}, {kN}}) {
      Floats& numbers = values.emplace_back(sizes[0] * (sizes.size() == 2 ? sizes[1] : 1));
      std::ranges::generate(numbers, [&] { return static_cast<float>(engine() % 9) - 4; });
      inputs.push_back(kept.emplace_back(device, numbers, sizes, float32));
    }
    const Results& results = outputs.emplace_back(call(model, inputs, {.sole_thread = sole_thread}));
    EXPECT_EQ(to_host<float>(results.tensor(0)), reference(form, m, values)) << m;
    EXPECT_EQ(to_host<float>(results.tensor(1)), reference(form, m, values)) << m;
  }

  std::uint64_t sole_thread = 1;
  std::vector<Tensor> kept; ///< this and the next: so that every call has new addresses
  std::vector<Results> outputs;
};

TEST_F(CublasLt, MultipliesInEveryLayoutInsideAndOutsideGraphs) {
  for (const Form& form : {Form{1, false, false, false, false},
                           {1, false, true, false, true},
                           {3, true, false, false, false},
                           {2, true, true, true, false}}) {
    for (const std::uint64_t no_graphs : {0, 1}) {
      const Model model = load(products(form), {.no_graphs = no_graphs});
      for (const int m : {16, 16, 16, 1, 0, 37}) {
        check_product(model, form, m);
      }
    }
  }
}

TEST_F(CublasLt, LaunchesAPassingSizeDirectlyAndGivesAFrequentOneAGraph) {
  const Form form{1, false, true, false, true};
  const Model model = load(products(form));
  for (const int m : {8, 9, 10, 11}) {
    check_product(model, form, m);
  }
  EXPECT_EQ(model.stats().graph_builds, 1);
  EXPECT_EQ(model.stats().direct_launches, 9);
  for (int i = 0; i < 6; ++i) {
    check_product(model, form, 12);
  }
  EXPECT_EQ(model.stats().graph_builds, 2);
  EXPECT_EQ(model.stats().direct_launches, 9 + (3 * 3));
}

TEST_F(CublasLt, GraphsGoAroundItsCallsWhereOtherThreadsMaySynchronise) {
  const Form form{1, false, true, false, true};
  const Model model = load(products(form, 4));
  for (const std::uint64_t alone : {0, 1, 0}) {
    sole_thread = alone;
    for (const int m : {8, 8, 8, 9, 0, 8}) {
      check_product(model, form, m);
    }
    EXPECT_TRUE(eventually([&] {
      const std::uint64_t before = model.stats().direct_launches;
      check_product(model, form, 8);
      return model.stats().direct_launches - before == (alone != 0 ? 0 : 2);
    }));
  }
}

TEST_F(CublasLt, AThreadThatSynchronisesTheDeviceGetsNoError) {
  const auto synchronize = [function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxSynchronize")] {
    const device::Scope scope(device::open({device::Kind::cuda, 0}));
    return reinterpret_cast<int (*)()>(function)();
  };
  std::atomic<int> errors = 0;
  fake::Control* fake = fake_control("libcuda.so.1");
  if (fake != nullptr) { // There it comes at the worst moment each time.
    fake->before = [&](const std::string& name) { errors += name == "cublasLtMatmul" && synchronize() != 0 ? 1 : 0; };
  }
  {
    const std::jthread bystander([&](const std::stop_token& stop) {
      while (fake == nullptr && !stop.stop_requested()) {
        errors += synchronize() != 0 ? 1 : 0;
      }
    });
    sole_thread = 0;
    const Form form{1, false, true, false, true};
    const Model model = load(products(form, 4));
    for (int i = 0; i < 20; ++i) {
      EXPECT_NO_THROW(check_product(model, form, 1 + (i % 3)));
    }
  }
  if (fake != nullptr) {
    fake->before = nullptr;
  }
  EXPECT_EQ(errors, 0);
}

// In a process of its own, since the library is opened and started only once.
TEST(CublasLtStart, WaitsForTheFirstProductAndAFailureLeavesTheModelWorking) {
  fake::Control* fake = fake_control("libcuda.so.1");
  if (fake == nullptr) {
    GTEST_SKIP() << "needs the fake driver";
  }
  const auto scenario = [&] {
    PackageBuilder package;
    package.entry("plain", {chain(3)});
    package.entry("product", {products({1, false, false, false, false})});
    const Model model(package.write({"sm_90"}));
    const bool plain = ints(call(model, {Tensor(model.device(), Ints{4})})) == chained({4}, 3);
    const bool unopened = std::ranges::count(fake->calls, "cublasLtCreate") == 0;
    fake->fail("cublasLtCreate", 1);
    const auto zeros = [&](const Sizes& sizes) { return Tensor(model.device(), Floats(kK * kN), sizes, float32); };
    const std::array tensors{zeros({1, kK}), zeros({kK * kN}), zeros({kN}), zeros({kN})};
    Results results;
    const auto refused = fails(INGOT_ERROR_DEVICE, {"needs cuBLASLt"}, [&] {
      model.call(1, std::vector<ingot_value>(tensors.begin(), tensors.end()), results);
    });
    const bool works = ints(call(model, {Tensor(model.device(), Ints{5})})) == chained({5}, 3);
    std::cerr << plain << unopened << static_cast<bool>(refused) << works << refused.message();
  };
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT((scenario(), std::exit(0)), testing::ExitedWithCode(0), "1111"); // NOLINT(concurrency-mt-unsafe)
}

TEST_P(Conformance, FallsBackWhereTheLibraryHasNoAlgorithm) {
  VariantBuilder v;
  const Ref a = v.input({16});
  // No matrix has these strides.
  const auto matrix = [&](int operand) {
    return concat("{'operand': ", operand, ", 'strides': ", v.ids({0, 1, 1}), "}");
  };
  const std::string product =
      concat("{'library': 'cublaslt', 'call': 'matmul', 'params': {'batch': ", v.id(1), ", 'm': ", v.id(4),
             ", 'n': ", v.id(4), ", 'k': ", v.id(4), ", 'dtype': 'float32', 'alpha': 1, 'beta': 0, 'a': ", matrix(1),
             ", 'b': ", matrix(2), ", 'out': ", matrix(0), "}}");
  v.add(v.launch(v.output({16}), a, a, {product, v.combine_call(16, 1, 2, 0)}));
  const Ints values = random(16);
  EXPECT_EQ(ints(call(load(v), {Tensor(device, values)})), combined(values, 2, values));
}

} // namespace
} // namespace ingot::test

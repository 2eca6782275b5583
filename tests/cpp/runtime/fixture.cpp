#include "runtime/fixture.hpp"

#include <dlfcn.h>

#include <thread>

namespace ingot::test {
namespace {

// The hand-written kernels are no code that an AMD GPU could run.
std::vector<const char*> conformance_devices() {
  return fake_control(kHipLibrary) != nullptr ? std::vector{"cpu", "cuda", "hip"} : std::vector{"cpu", "cuda"};
}

} // namespace

fake::Control* fake_control(const char* library) {
  void* opened = dlopen(library, RTLD_NOW);
  void* symbol = opened != nullptr ? dlsym(opened, "ingot_fake_control") : nullptr;
  return symbol != nullptr ? reinterpret_cast<fake::Control* (*)()>(symbol)() : nullptr;
}

INSTANTIATE_TEST_SUITE_P(On, Conformance, testing::ValuesIn(conformance_devices()),
                         [](const auto& test) { return std::string(test.param); });

ingot_value Tensor::view(std::int64_t offset, Sizes sizes, Sizes strides) {
  ingot_value value = tensor_value(get().data, get().device, get().dtype, kept_.emplace_back(std::move(sizes)));
  value.as.tensor.strides = kept_.emplace_back(std::move(strides)).data();
  value.as.tensor.byte_offset = static_cast<std::uint64_t>(offset) * get().dtype.bits / 8;
  return value;
}

void DeviceTest::use(const std::string& name) {
  check(ingot_device_parse(name.c_str(), &device));
  if (name == "cuda" && ingot_device_describe(device, &info) != INGOT_OK) {
    GTEST_SKIP() << "needs an NVIDIA GPU";
  }
  check(ingot_device_describe(device, &info));
}

Model DeviceTest::load(const PackageBuilder& package, ingot_load_options options) const {
  options.device = info.name;
  return Model(package.write({info.target}), options);
}

Model DeviceTest::load(const VariantBuilder& variant, ingot_load_options options) const {
  PackageBuilder package;
  package.entry("forward", {variant});
  return load(package, options);
}

Ints DeviceTest::random(std::int64_t count) {
  Ints values(static_cast<std::size_t>(count));
  for (std::int32_t& value : values) {
    value = static_cast<std::int32_t>(engine());
  }
  return values;
}

Results call(const Model& model, const std::vector<ingot_value>& inputs, const ingot_call_options& options) {
  Results results = model(inputs, options);
  check(ingot_stream_synchronize(model.device(), options.stream));
  return results;
}

Ints ints(const Results& results, std::size_t index, ingot_stream stream) {
  return to_host<std::int32_t>(results.tensor(index), stream);
}

Ints combined(const Ints& a, std::int32_t scale, const Ints& b) {
  Ints result(a.size());
  for (std::size_t i = 0; i < a.size(); ++i) {
    result[i] = static_cast<std::int32_t>((std::int64_t{a[i]} * scale) + b[i]);
  }
  return result;
}

VariantBuilder chain(int steps, const std::vector<int>& kernels, bool from_host) {
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref a = v.input({n}, from_host ? "'dtype': 'int32', 'host': true" : "'dtype': 'int32'");
  Ref last = a;
  for (int i = 0; i < steps; ++i) {
    const Ref next = i + 1 == steps ? v.output({n}) : v.temp(n);
    v.add(v.combine(next, last, a, n, 3, kernels[static_cast<std::size_t>(i) % kernels.size()]));
    last = next;
  }
  return v;
}

Ints chained(const Ints& a, int steps) { return steps == 0 ? a : combined(chained(a, steps - 1), 3, a); }

bool eventually(const std::function<bool()>& attempt) {
  for (int tries = 0; tries < 20'000; ++tries) {
    if (attempt()) {
      return true;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

testing::AssertionResult fails(ingot_status status, const Texts& parts, const std::function<void()>& body) {
  try {
    body();
  } catch (const Exception& error) {
    const std::string message = error.what();
    for (const std::string& part : parts) {
      if (message.find(part) == std::string::npos) {
        return testing::AssertionFailure() << "no \"" << part << "\" in: " << message;
      }
    }
    return testing::AssertionResult(error.status() == status) << "status " << error.status() << ": " << message;
  }
  return testing::AssertionFailure() << "it did not fail";
}

} // namespace ingot::test

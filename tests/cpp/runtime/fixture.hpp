#pragma once

#include <gtest/gtest.h>
#include <ingot/ingot.hpp>

#include <algorithm>
#include <deque>
#include <functional>
#include <random>

#include "base/error.hpp"
#include "fake_cuda/control.hpp"
#include "runtime/builder.hpp"

namespace ingot::test {

inline constexpr const char* kHipLibrary = "libamdhip64.so.7";

/// Null unless the library of that name is a fake one.
fake::Control* fake_control(const char* library);

/// A tensor on a device, which owns its memory and its shape.
class Tensor {
public:
  template <class Element>
  Tensor(ingot_device device, const std::vector<Element>& values, Sizes sizes, ingot_dtype dtype = int32)
      : memory_(device, std::as_bytes(std::span(values))), sizes_(std::move(sizes)),
        whole_(tensor_value(memory_.data(), device, dtype, sizes_)) {}
  Tensor(ingot_device device, const Ints& values) : Tensor(device, values, {std::ssize(values)}) {}

  operator ingot_value() const { return whole_; } // NOLINT(*-explicit-*)
  [[nodiscard]] const ingot_tensor& get() const { return whole_.as.tensor; }
  /// The offset and the strides are in elements.
  ingot_value view(std::int64_t offset, Sizes sizes, Sizes strides);

private:
  Memory memory_;
  Sizes sizes_;
  ingot_value whole_;
  std::deque<Sizes> kept_;
};

/// The tests of one device. Those of a GPU run on a real one or on the fake driver, and are skipped without either.
class DeviceTest : public testing::Test {
protected:
  void use(const std::string& name);

  Model load(const PackageBuilder& package, ingot_load_options options = {}) const;
  Model load(const VariantBuilder& variant, ingot_load_options options = {}) const;
  Ints random(std::int64_t count);

  [[nodiscard]] bool on_gpu() const { return device.type != INGOT_DEVICE_CPU; }

  ingot_device device{};
  ingot_device_info info = sized<ingot_device_info>();
  std::mt19937 engine{7};
};

/// What must hold on every device.
class Conformance : public DeviceTest, public testing::WithParamInterface<const char*> {
protected:
  void SetUp() override { use(GetParam()); }
};

class Gpu : public DeviceTest {
protected:
  void SetUp() override { use("cuda"); }
};

Results call(const Model& model, const std::vector<ingot_value>& inputs, const ingot_call_options& options = {});
Ints ints(const Results& results, std::size_t index = 0, ingot_stream stream = nullptr);

/// What the kernel `combine` computes, with the same wrap-around.
Ints combined(const Ints& a, std::int32_t scale, const Ints& b);

/// t = a; then `steps` times t = t * 3 + a. Step i uses kernels[i % size].
VariantBuilder chain(int steps, const std::vector<int>& kernels = {kCombine}, bool from_host = false);
Ints chained(const Ints& a, int steps);

/// Whether `attempt` comes to hold, as it may only once another thread has done its work.
bool eventually(const std::function<bool()>& attempt);

/// Whether `body` fails with that status, and a message that has all those parts.
testing::AssertionResult fails(ingot_status status, const Texts& parts, const std::function<void()>& body);

} // namespace ingot::test

// One kernel on a GPU, outside any plan: export launches kernels this way to validate and to tune them.

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/error.hpp"
#include "device/registry.hpp"
#include "plan/read.hpp"
#include "python/bindings.hpp"

namespace nb = nanobind;

namespace ingot::python {
namespace {

class GpuKernel {
public:
  GpuKernel(int device_index, const std::string& json, const nb::bytes& binary)
      : device_(device::open({device::Kind::cuda, device_index})) {
    const device::Scope scope(device_);
    function_ = device_.load(read_kernel(json), {static_cast<const std::byte*>(binary.data()), binary.size()});
  }

  void launch(std::array<std::int64_t, 3> grid, const nb::list& args, std::uint64_t stream) const {
    const Kernel& kernel = function_->kernel();
    if (args.size() != kernel.params.size()) {
      fail(Fault::argument, "kernel '", kernel.name, "': expected ", kernel.params.size(), " arguments, got ",
           args.size());
    }
    const device::Scope scope(device_);
    device::Launch launch;
    set_grid(launch, *function_, grid);
    if (launch.kind == device::Launch::Kind::nothing) {
      return;
    }
    for (std::size_t i = 0; i < args.size(); ++i) {
      launch.args.push_back(word(i, args[i], launch));
    }
    const nb::gil_scoped_release release;
    device_.launch(launch, device::to_address(stream));
  }

private:
  std::uint64_t word(std::size_t index, nb::handle value, device::Launch& launch) const {
    const Kernel& kernel = function_->kernel();
    const ParamType type = kernel.params[index];
    if (type == ParamType::tensormap && nb::isinstance<nb::dict>(value)) {
      launch.maps.push_back(encode(value));
      return launch.maps.size() - 1;
    }
    if (double real = 0; is_floating(type) && nb::try_cast(value, real)) {
      return device::float_argument(type, real);
    }
    if (type == ParamType::ptr && value.is_none()) {
      return 0;
    }
    if (std::uint64_t bits = 0; (type == ParamType::ptr || type == ParamType::u64) && nb::try_cast(value, bits)) {
      return bits;
    }
    if (std::int64_t integer = 0; type != ParamType::tensormap && nb::try_cast(value, integer)) {
      return device::integer_argument(kernel, index, integer);
    }
    fail(Fault::input, "kernel '", kernel.name, "': expected argument ", index, " to fit ", name_of(type), ", got ",
         nb::repr(value).c_str());
  }

  [[nodiscard]] device::EncodedTensorMap encode(nb::handle fields) const {
    const auto sizes = nb::cast<std::vector<std::int64_t>>(fields["sizes"]);
    const auto strides = nb::cast<std::vector<std::int64_t>>(fields["strides"]);
    const TensorMap map{.box = nb::cast<std::vector<std::uint32_t>>(fields["box"]),
                        .item = nb::cast<std::int64_t>(fields["item"]),
                        .type = nb::cast<std::uint32_t>(fields["type"]),
                        .swizzle = nb::cast<std::uint32_t>(fields["swizzle"]),
                        .nan_fill = nb::cast<bool>(fields.attr("get")("nan_fill", false))};
    device::TensorMapShape shape{&map, device::to_address(nb::cast<std::uint64_t>(fields["address"]))};
    if (sizes.empty() || sizes.size() > shape.sizes.size() || strides.size() != sizes.size() ||
        map.box.size() != sizes.size()) {
      fail(Fault::input, "tensor map: expected 1 to 5 sizes, with as many strides and box sizes, got ", sizes.size(),
           ", ", strides.size(), " and ", map.box.size());
    }
    std::ranges::copy(sizes, shape.sizes.begin());
    std::ranges::copy(strides, shape.strides.begin());
    return device_.encode(shape);
  }

  device::Device& device_;
  std::unique_ptr<device::Function> function_;
};

nb::list devices() {
  nb::list result;
  for (const device::Info& info : device::gpus()) {
    nb::dict fields;
    fields["name"] = info.name;
    fields["target"] = info.target;
    fields["product"] = info.product;
    fields["sm_count"] = info.processors;
    fields["shared_memory"] = info.shared_memory;
    fields["total_memory"] = info.total_memory;
    result.append(fields);
  }
  return result;
}

} // namespace

void bind_gpu_kernel(nb::module_& module) {
  module.def("devices", &devices);
  nb::class_<GpuKernel>(module, "GpuKernel")
      .def(nb::init<int, const std::string&, const nb::bytes&>(), nb::arg("device_index"), nb::arg("kernel_json"),
           nb::arg("binary"))
      .def("launch", &GpuKernel::launch, nb::arg("grid"), nb::arg("args"), nb::arg("stream"));
}

} // namespace ingot::python

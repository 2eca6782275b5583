#include <nanobind/stl/filesystem.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/shape.hpp"
#include "package/write.hpp"
#include "python/arrays.hpp"
#include "python/bindings.hpp"

namespace ingot::python {
namespace {

bool is_row_major(const ingot_tensor& tensor, std::span<const std::int64_t> sizes) {
  const std::vector<std::int64_t> strides = dense_strides(sizes);
  for (std::size_t axis = 0; tensor.strides != nullptr && axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1 && tensor.strides[axis] != strides[axis]) {
      return false;
    }
  }
  return true;
}

/// Views of the arrays in a dict, valid while `keep` holds what this adds to it.
std::vector<StoredTensor> view_arrays(const nb::dict& arrays, std::vector<nb::object>& keep) {
  Libraries libraries({INGOT_DEVICE_CPU, 0});
  std::vector<StoredTensor> tensors;
  for (const auto [key, array] : arrays) {
    std::string name = nb::str(key).c_str();
    const Library* library = libraries.find(array);
    if (library == nullptr) {
      fail(Fault::input, "'", name, "': expected an array, got ", name_of_type(array));
    }
    const ingot_tensor tensor = library->view(array, name, keep).tensor;
    const DType dtype = dtype_of(tensor, name);
    std::vector<std::int64_t> sizes(tensor.shape, tensor.shape + tensor.ndim);
    const std::optional<std::int64_t> bytes = dense_bytes(dtype, sizes);
    const bool on_host = tensor.device.type == INGOT_DEVICE_CPU || tensor.device.type == INGOT_DEVICE_CUDA_HOST;
    if (!on_host || !bytes || (*bytes != 0 && !is_row_major(tensor, sizes))) {
      fail(Fault::input, "'", name, "': expected a contiguous array in host memory");
    }
    const std::byte* data = static_cast<const std::byte*>(tensor.data) + tensor.byte_offset;
    tensors.push_back({std::move(name), dtype, std::move(sizes), {data, static_cast<std::size_t>(*bytes)}});
  }
  return tensors;
}

} // namespace

void bind_write(nb::module_& module) {
  using nb::literals::operator""_a;
  module.def(
      "write_safetensors",
      [](const std::filesystem::path& path, const nb::dict& arrays) {
        std::vector<nb::object> keep;
        std::vector<StoredTensor> tensors = view_arrays(arrays, keep);
        const nb::gil_scoped_release unlocked;
        write_safetensors(path, std::move(tensors));
      },
      "path"_a, "tensors"_a);
  module.def(
      "write_package",
      [](const std::filesystem::path& path, const nb::dict& weights, const nb::dict& blobs) {
        std::vector<nb::object> keep;
        std::vector<StoredTensor> tensors = view_arrays(weights, keep);
        for (const auto [name, value] : blobs) {
          const auto bytes = nb::cast<nb::bytes>(value);
          keep.push_back(bytes);
          tensors.push_back(blob(nb::str(name).c_str(), {bytes.c_str(), bytes.size()}));
        }
        const nb::gil_scoped_release unlocked;
        write_package(path, std::move(tensors));
      },
      "path"_a, "weights"_a, "blobs"_a);
}

} // namespace ingot::python

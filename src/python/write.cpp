#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/shape.hpp"
#include "package/kind.hpp"
#include "package/package.hpp"
#include "package/waiting.hpp"
#include "package/write.hpp"
#include "python/arrays.hpp"
#include "python/bindings.hpp"
#include "python/signals.hpp"
#include "run/tensor.hpp"

namespace ingot::python {
namespace {

/// Nothing unless the tensor is row-major and in host memory.
std::optional<std::span<const std::byte>> bytes_of(const ingot_tensor& tensor, std::string_view name) {
  const std::span sizes = run::sizes_of(tensor);
  const std::optional<std::int64_t> bytes = dense_bytes(dtype_of(tensor, name), sizes);
  if (!bytes || (*bytes != 0 && !(run::on_host(tensor) && is_row_major(tensor)))) {
    return std::nullopt;
  }
  return std::span<const std::byte>(run::data_of(tensor), static_cast<std::size_t>(*bytes));
}

/// The arrays of a dict as the writers take them.
class Arrays {
public:
  explicit Arrays(const nb::dict& arrays) {
    for (const auto [key, array] : arrays) {
      std::string name = nb::str(key).c_str();
      const ingot_tensor tensor = view(array, name, keep);
      StoredTensor stored{name, dtype_of(tensor, name), {tensor.shape, tensor.shape + tensor.ndim}, {}};
      if (const auto bytes = bytes_of(tensor, name)) {
        stored.bytes = *bytes;
      } else {
        pieces[name] = [this, name, array = nb::handle(array)](const Sink& sink) { pour(array, name, sink); };
      }
      tensors.push_back(std::move(stored));
    }
  }
  Arrays(const Arrays&) = delete;
  Arrays& operator=(const Arrays&) = delete;
  ~Arrays() = default;

  std::vector<StoredTensor> tensors;
  Pieces pieces; ///< of those that are on a GPU or not row-major
  std::vector<nb::object> keep;

private:
  ingot_tensor view(nb::handle array, const std::string& name, std::vector<nb::object>& kept) {
    const Library* library = libraries_.find(array);
    if (library == nullptr) {
      fail(Fault::input, "'", name, "': expected an array, got ", name_of_type(array));
    }
    kept.push_back(nb::borrow(array));
    return library->view(array, name, kept).tensor;
  }

  void pour(nb::handle array, const std::string& name, const Sink& sink) {
    const nb::gil_scoped_acquire locked;
    for (const nb::handle piece : libraries_.find(array)->adapter().attr("host_pieces")(array)) {
      std::vector<nb::object> kept;
      const auto bytes = bytes_of(view(piece, name, kept), name);
      if (!bytes) {
        fail(Fault::input, "'", name, "': expected a contiguous array in host memory");
      }
      const nb::gil_scoped_release release;
      sink(*bytes);
    }
  }

  Libraries libraries_{{INGOT_DEVICE_CPU, 0}};
};

SafetensorsFile checked_file(const std::filesystem::path& path) {
  SafetensorsFile file(path);
  file.read_checksums();
  return file;
}

/// Writes the weights file at `path` again, with this metadata and also the named tensors of `other`.
void merge_weights(const std::filesystem::path& path, const std::filesystem::path& other,
                   const std::vector<std::string>& names, const Metadata& metadata) {
  unlocked([&] {
    const SafetensorsFile first = checked_file(path);
    const SafetensorsFile second = checked_file(other);
    std::vector<const FileTensor*> tensors;
    for (const FileTensor& tensor : first.tensors()) {
      tensors.push_back(&tensor);
    }
    for (const std::string& name : names) {
      if (tensors.emplace_back(second.find(name)) == nullptr) {
        fail(Fault::package, second.path(), ": the weight '", name, "' is missing");
      }
    }
    copy_weights(path, tensors, metadata);
  });
}

} // namespace

void bind_write(nb::module_& module) {
  using nb::literals::operator""_a;
  module.def(
      "write_safetensors",
      [](const std::filesystem::path& path, const nb::dict& arrays) {
        Arrays given(arrays);
        unlocked([&] { write_safetensors(path, std::move(given.tensors), {}, given.pieces); });
      },
      "path"_a, "tensors"_a);
  module.def(
      "write_weights",
      [](const std::filesystem::path& path, const nb::dict& arrays, const Metadata& metadata) {
        Arrays given(arrays);
        return unlocked([&] { return write_weights(path, std::move(given.tensors), given.pieces, metadata); });
      },
      "path"_a, "tensors"_a, "metadata"_a);
  module.def("merge_weights", merge_weights, "path"_a, "other"_a, "names"_a, "metadata"_a);
  module.def(
      "write_package",
      [](const std::filesystem::path& path, const nb::dict& weights, const nb::dict& blobs, bool flush) {
        Arrays given(weights);
        for (const auto [name, value] : blobs) {
          const auto bytes = nb::cast<nb::bytes>(value);
          given.keep.push_back(bytes);
          given.tensors.push_back(blob(nb::str(name).c_str(), {bytes.c_str(), bytes.size()}));
        }
        unlocked([&] { write_package(path, std::move(given.tensors), given.pieces, flush); });
      },
      "path"_a, "weights"_a, "blobs"_a, "flush"_a = true);
  module.def(
      "waiting_weights",
      [](const std::filesystem::path& package, const std::filesystem::path& weights) {
        return std::filesystem::path(waiting_weights(checked_file(package), weights));
      },
      "package"_a, "weights"_a);
  module.def("kind_of", [](const std::filesystem::path& path) { return name_of(kind_of(path)); });
  module.def("metadata", [](const std::filesystem::path& path) { return checked_file(path).metadata(); });
  module.def("manifest", [](const std::filesystem::path& path) {
    const std::vector<std::byte> text = Package(path).file().find("__ingot__/manifest")->read();
    return nb::bytes(text.data(), text.size());
  });
}

} // namespace ingot::python

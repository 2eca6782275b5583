#pragma once

// From Python arrays to tensors and back. All of it needs the GIL.

#include <ingot/ingot.h>
#include <nanobind/nanobind.h>

#include <deque>
#include <string_view>
#include <utility>
#include <vector>

#include "base/dtype.hpp"
#include "python/dlpack.hpp"

namespace ingot::python {

namespace nb = nanobind;

/// Throws Fault::input, naming `name`, for a dtype that Ingot lacks.
DType dtype_of(const ingot_tensor& tensor, std::string_view name);
ingot_dtype to_c(DType dtype);
/// Whether its elements are consecutive and in order.
bool is_row_major(const ingot_tensor& tensor);
/// The name of an object's type, for messages.
const char* name_of_type(nb::handle object);

struct View {
  ingot_tensor tensor{};
  bool writable = true; ///< writes are allowed, and reach the caller's array
};

/// An array library such as PyTorch, on one device: an `ingot._arrays.Library` with its attributes looked up once.
class Library {
public:
  Library(nb::object adapter, ingot_device device);

  [[nodiscard]] nb::handle adapter() const { return adapter_; }
  [[nodiscard]] bool is_torch() const { return is_neg_.is_valid(); }

  /// Valid while `keep` holds what this adds to it. Throws Fault::input, naming `name`, for an array with no plain
  /// view.
  View view(nb::handle array, std::string_view name, std::vector<nb::object>& keep) const;

  /// Tells autograd that an array's contents change behind its back.
  void mark_written(nb::handle array) const;

  /// Whether the library can make arrays on the device. Otherwise results go through adapter().wrap.
  [[nodiscard]] bool can_allocate() const { return empty_.is_valid(); }
  /// A new row-major array with the dtype and shape of `like`, and its address.
  [[nodiscard]] std::pair<nb::object, void*> allocate(const ingot_tensor& like) const;

  /// The stream that the library's work on the device now goes to.
  [[nodiscard]] ingot_stream current_stream() const;

private:
  View plain_view(nb::handle array, std::vector<nb::object>& keep) const;
  [[nodiscard]] bool is_lazy(nb::handle array, ingot_dtype dtype) const;

  nb::object adapter_;
  ingot_device device_;
  const dlpack::ExchangeApi* exchange_ = nullptr;
  nb::object capsule_;
  nb::object is_neg_;
  nb::object is_conj_;
  nb::object mark_written_;
  nb::object empty_;
  std::array<nb::object, kDTypes.size()> dtypes_;
};

/// The libraries of the types met so far. What it returns lives as long as it does.
class Libraries {
public:
  explicit Libraries(ingot_device device) : device_(device) {}

  /// Null when the object is no array.
  const Library* find(nb::handle object) {
    for (const auto& [type, library] : types_) {
      if (type.is(object.type())) {
        return library;
      }
    }
    return add(object.type());
  }

  /// For results when no argument decides: PyTorch if the process has imported it, else NumPy.
  const Library& fallback();

private:
  const Library* add(nb::handle type);

  ingot_device device_;
  std::vector<std::pair<nb::object, const Library*>> types_;
  std::deque<Library> libraries_;
};

} // namespace ingot::python

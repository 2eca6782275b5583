#include "python/arrays.hpp"

#include <algorithm>
#include <span>

#include "base/error.hpp"
#include "base/shape.hpp"

namespace ingot::python {
namespace {

nb::object steal_checked(PyObject* result) {
  if (result == nullptr) {
    nb::raise_python_error();
  }
  return nb::steal(result);
}

/// A call with none of nanobind's conversions.
template <class... Handles> nb::object call(nb::handle function, const Handles&... arguments) {
  const std::array<PyObject*, sizeof...(Handles)> pointers{arguments.ptr()...};
  return steal_checked(PyObject_Vectorcall(function.ptr(), pointers.data(), pointers.size(), nullptr));
}

nb::object optional_attribute(nb::handle object, const char* name) {
  nb::object value = object.attr(name);
  return value.is_none() ? nb::object() : value;
}

View read_capsule(nb::handle capsule) {
  // The capsule keeps its name, and so frees the tensor when it goes.
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kVersionedCapsule) != 0) {
    const auto* managed =
        static_cast<const dlpack::VersionedManaged*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kVersionedCapsule));
    if (managed->version.major != dlpack::kMajorVersion) {
      throw nb::buffer_error("its DLPack version is too new");
    }
    return {managed->tensor, (managed->flags & (dlpack::kReadOnly | dlpack::kCopied)) == 0};
  }
  const auto* managed = static_cast<const dlpack::Managed*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsule));
  if (managed == nullptr) {
    nb::raise_python_error();
  }
  return {managed->tensor};
}

std::span<const std::int64_t> shape_of(const ingot_tensor& tensor) {
  return {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
}

} // namespace

DType dtype_of(const ingot_tensor& tensor, std::string_view name) {
  const auto [code, bits, lanes] = tensor.dtype;
  const std::optional<DType> dtype = dtype_from_dlpack(code, bits, lanes);
  if (!dtype) {
    fail(Fault::input, "'", name, "' has a dtype that Ingot lacks: DLPack code ", +code, " with ", +bits, " bits");
  }
  return *dtype;
}

ingot_dtype to_c(DType dtype) { return {info_of(dtype).dlpack_code, static_cast<std::uint8_t>(8 * size_of(dtype)), 1}; }

bool is_row_major(const ingot_tensor& tensor) {
  const std::span sizes = shape_of(tensor);
  if (tensor.strides == nullptr || std::ranges::count(sizes, 0) != 0) {
    return true;
  }
  const std::vector<std::int64_t> strides = dense_strides(sizes);
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1 && tensor.strides[axis] != strides[axis]) {
      return false;
    }
  }
  return true;
}

const char* name_of_type(nb::handle object) { return object.is_none() ? "None" : Py_TYPE(object.ptr())->tp_name; }

Library::Library(nb::object adapter, ingot_device device)
    : adapter_(std::move(adapter)), device_(device), capsule_(adapter_.attr("capsule")),
      is_neg_(optional_attribute(adapter_, "is_neg")), is_conj_(optional_attribute(adapter_, "is_conj")),
      mark_written_(optional_attribute(adapter_, "mark_written")), empty_(optional_attribute(adapter_, "empty")) {
  const nb::object exchange = adapter_.attr("exchange");
  if (PyCapsule_IsValid(exchange.ptr(), dlpack::kExchangeCapsule) != 0) {
    const auto* api = static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(exchange.ptr(), dlpack::kExchangeCapsule));
    exchange_ = api->version.major == dlpack::kMajorVersion && api->view != nullptr ? api : nullptr;
  }
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    dtypes_[i] = adapter_.attr("dtype")(nb::str(kDTypes[i].name.data(), kDTypes[i].name.size()));
  }
}

View Library::plain_view(nb::handle array, std::vector<nb::object>& keep) const {
  if (exchange_ == nullptr) {
    return read_capsule(keep.emplace_back(call(capsule_, array)));
  }
  View view;
  if (exchange_->view(array.ptr(), &view.tensor) != 0) {
    nb::raise_python_error();
  }
  keep.push_back(nb::borrow(array));
  return view;
}

// PyTorch may leave a negation or a conjugation pending in a flag that DLPack drops.
bool Library::is_lazy(nb::handle array, ingot_dtype dtype) const {
  const bool complex = dtype.code == INGOT_DTYPE_COMPLEX;
  return is_torch() && (complex || dtype.code == INGOT_DTYPE_FLOAT) &&
         (call(is_neg_, array).is(Py_True) || (complex && call(is_conj_, array).is(Py_True)));
}

View Library::view(nb::handle array, std::string_view name, std::vector<nb::object>& keep) const {
  View view;
  try {
    view = plain_view(array, keep);
    if (is_lazy(array, view.tensor.dtype)) [[unlikely]] {
      view = {plain_view(adapter_.attr("resolve")(array), keep).tensor, false};
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) {
      throw;
    }
    const nb::str text(error.value());
    const std::string_view reason = text.c_str();
    fail(Fault::input, "'", name, "': expected a dense array in memory, got a ", name_of_type(array),
         " that DLPack cannot describe: ", reason.substr(0, reason.find('\n')));
  }
  if (view.tensor.data == nullptr && std::ranges::count(shape_of(view.tensor), 0) == 0) {
    fail(Fault::input, "'", name, "': expected a dense array in memory, got a ", name_of_type(array), " with no data");
  }
  return view;
}

void Library::mark_written(nb::handle array) const {
  if (mark_written_.is_valid()) {
    call(mark_written_, nb::make_tuple(array));
  }
}

std::pair<nb::object, void*> Library::allocate(const ingot_tensor& like) const {
  const DType dtype = dtype_of(like, "the result");
  const nb::object& library_dtype = dtypes_[static_cast<std::size_t>(dtype)];
  if (library_dtype.is_none()) {
    fail(Fault::input, "a result is ", dtype, ", which ", nb::str(adapter_.attr("name")).c_str(),
         " lacks; pass arrays of a library that has it, such as PyTorch");
  }
  const nb::object sizes = steal_checked(PyTuple_New(like.ndim));
  const nb::object strides = steal_checked(PyTuple_New(like.ndim));
  std::uint64_t stride = 1;
  for (int axis = like.ndim - 1; axis >= 0; --axis) {
    PyTuple_SET_ITEM(sizes.ptr(), axis, steal_checked(PyLong_FromLongLong(like.shape[axis])).release().ptr());
    PyTuple_SET_ITEM(strides.ptr(), axis, steal_checked(PyLong_FromUnsignedLongLong(stride)).release().ptr());
    stride *= static_cast<std::uint64_t>(std::max<std::int64_t>(like.shape[axis], 1));
  }
  nb::object array = call(empty_, sizes, strides, library_dtype);
  ingot_tensor tensor{};
  if (exchange_ == nullptr) {
    tensor = read_capsule(call(capsule_, array)).tensor;
  } else if (exchange_->view(array.ptr(), &tensor) != 0) {
    nb::raise_python_error();
  }
  return {std::move(array), static_cast<std::byte*>(tensor.data) + tensor.byte_offset};
}

ingot_stream Library::current_stream() const {
  void* stream = nullptr;
  if (device_.type == INGOT_DEVICE_CPU) {
    return stream;
  }
  if (exchange_ == nullptr) {
    return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(adapter_.attr("current_stream")()));
  }
  if (exchange_->current_stream(device_.type, device_.index, &stream) != 0) {
    nb::raise_python_error();
  }
  return stream;
}

const Library* Libraries::add(nb::handle type) {
  nb::object adapter = nb::module_::import_("ingot._runtime.arrays")
                           .attr("library_of")(type, device_.type != INGOT_DEVICE_CPU, device_.index);
  if (adapter.is_none()) {
    return nullptr;
  }
  // Built apart, since Python code in the constructor may let another thread in here.
  Library built(std::move(adapter), device_);
  const Library* library = &libraries_.emplace_back(std::move(built));
  types_.emplace_back(nb::borrow(type), library);
  return library;
}

const Library& Libraries::fallback() {
  const nb::object type = nb::module_::import_("ingot._runtime.arrays").attr("fallback_type")();
  const auto known = std::ranges::find_if(types_, [&](const auto& entry) { return entry.first.is(type); });
  return *(known != types_.end() ? known->second : add(type));
}

} // namespace ingot::python

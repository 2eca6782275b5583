#include "python/plain_array.hpp"

#include "base/shape.hpp"
#include "python/bindings.hpp"
#include "python/dlpack.hpp"

namespace nb = nanobind;

namespace ingot::python {
namespace {

template <class Managed> constexpr const char* kNameOf = dlpack::kCapsule;
template <> constexpr const char* kNameOf<dlpack::VersionedManaged> = dlpack::kVersionedCapsule;

template <class Managed> nb::object make_capsule(Managed managed, std::shared_ptr<const void> owner) {
  struct Export {
    Managed managed;
    std::shared_ptr<const void> owner;
  };
  auto exported = std::make_unique<Export>(Export{managed, std::move(owner)});
  exported->managed.context = exported.get();
  exported->managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->context); };
  // A receiver renames the capsule, and calls the deleter itself.
  PyObject* capsule = PyCapsule_New(&exported->managed, kNameOf<Managed>, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kNameOf<Managed>) != 0) {
      auto* unclaimed = static_cast<Managed*>(PyCapsule_GetPointer(self, kNameOf<Managed>));
      unclaimed->deleter(unclaimed);
    }
  });
  if (capsule == nullptr) {
    nb::raise_python_error();
  }
  [[maybe_unused]] const Export* owned_by_capsule = exported.release();
  return nb::steal(capsule);
}

} // namespace

PlainArray::PlainArray(const ingot_tensor& tensor) : shared_(std::make_shared<Shared>()) {
  Shared& shared = *shared_;
  shared.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  shared.strides = tensor.strides == nullptr ? dense_strides(shared.shape)
                                             : std::vector(tensor.strides, tensor.strides + tensor.ndim);
  shared.tensor = tensor;
  shared.tensor.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  shared.tensor.byte_offset = 0;
  shared.tensor.shape = shared.shape.data();
  shared.tensor.strides = shared.strides.data();
}

PlainArray PlainArray::allocate(const ingot_tensor& like) {
  PlainArray array({.device = like.device, .ndim = like.ndim, .dtype = like.dtype, .shape = like.shape});
  array.shared_->tensor.data = array.shared_->memory.emplace(like.device, byte_size(like)).data();
  return array;
}

bool PlainArray::revoke() {
  revoked_ = true;
  return shared_.use_count() == 1;
}

nb::object PlainArray::capsule(bool versioned) const {
  if (revoked_) {
    throw nb::buffer_error("this array was lent to a host function, which has returned");
  }
  if (versioned) {
    return make_capsule(dlpack::VersionedManaged{.version = {dlpack::kMajorVersion, 1}, .tensor = tensor()}, shared_);
  }
  return make_capsule(dlpack::Managed{.tensor = tensor()}, shared_);
}

void bind_plain_array(nb::module_& module) {
  using nb::literals::operator""_a;
  const auto device_of = [](const PlainArray& array) {
    return nb::make_tuple(array.tensor().device.type, array.tensor().device.index);
  };
  nb::class_<PlainArray>(module, "Array")
      .def("revoke", &PlainArray::revoke)
      .def("__dlpack_device__", device_of)
      .def(
          "__dlpack__",
          [=](const PlainArray& array, nb::handle /*stream*/, nb::handle max_version, nb::handle device,
              nb::handle copy) {
            if (copy.is(Py_True) || !(device.is_none() || device.equal(device_of(array)))) {
              throw nb::buffer_error("an Ingot array can be shared where it is, but not copied");
            }
            return array.capsule(!max_version.is_none() && nb::cast<int>(max_version[0]) >= 1);
          },
          nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(), "dl_device"_a = nb::none(),
          "copy"_a = nb::none());
}

} // namespace ingot::python

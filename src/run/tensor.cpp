#include "run/tensor.hpp"

#include "base/error.hpp"
#include "schedule/footprint.hpp"

namespace ingot::run {
namespace {

schedule::Footprint footprint_of(const device::View& view) {
  using schedule::Polynomial;
  schedule::Footprint result{
      Polynomial(static_cast<std::int64_t>(device::to_word(view.data))), Polynomial(view.item), {}};
  for (std::size_t axis = 0; axis < view.sizes.size(); ++axis) {
    result.axes.push_back({Polynomial(view.sizes[axis]), Polynomial(view.strides[axis]) * result.item});
  }
  return result;
}

} // namespace

device::View view_of(const ingot_tensor& tensor) {
  const auto sizes = sizes_of(tensor);
  return {data_of(tensor), on_host(tensor), tensor.dtype.bits / 8, std::vector(sizes.begin(), sizes.end()),
          tensor.strides == nullptr ? device::row_major_strides(sizes)
                                    : std::vector(tensor.strides, tensor.strides + tensor.ndim)};
}

bool may_overlap(const device::View& a, const device::View& b) {
  return a.elements() != 0 && b.elements() != 0 && !provably_disjoint(footprint_of(a), footprint_of(b));
}

std::string print(ingot_dtype dtype) {
  const auto known = dtype_from_dlpack(dtype.code, dtype.bits, dtype.lanes);
  return known
             ? concat(*known)
             : concat("DLPack code ", int{dtype.code}, " with ", int{dtype.bits}, " bits and ", dtype.lanes, " lanes");
}

std::string print(ingot_device device) {
  switch (device.type) {
  case INGOT_DEVICE_CPU:
  case INGOT_DEVICE_CUDA_HOST:
  case INGOT_DEVICE_ROCM_HOST:
    return "cpu";
  case INGOT_DEVICE_CUDA:
    return concat("cuda:", device.index);
  case INGOT_DEVICE_ROCM:
    return concat("hip:", device.index);
  default:
    return concat("DLPack device type ", device.type);
  }
}

} // namespace ingot::run

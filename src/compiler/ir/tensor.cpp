#include "compiler/ir/tensor.hpp"

#include <cstring>
#include <numeric>

#include "base/error.hpp"

namespace ingot::compiler {
namespace {

std::int64_t product_of(const Numbers& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

std::int64_t offset_of(const Tensor& tensor, const Numbers& point) {
  std::int64_t place = 0;
  for (std::size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
    if (point[axis] < 0 || point[axis] >= tensor.sizes[axis]) {
      fail(Fault::internal, "it reaches ", point[axis], " on axis ", axis, ", which has size ", tensor.sizes[axis]);
    }
    place = place * tensor.sizes[axis] + point[axis];
  }
  return place * size_of(tensor.dtype);
}

} // namespace

void each_point(const Numbers& sizes, const std::function<void(const Numbers&)>& visit) {
  Numbers point(sizes.size());
  for (std::int64_t left = product_of(sizes); left > 0; --left) {
    visit(point);
    for (std::size_t axis = sizes.size(); axis-- > 0;) {
      point[axis] = (point[axis] + 1) % sizes[axis];
      if (point[axis] != 0) {
        break;
      }
    }
  }
}

Scalar Tensor::operator[](const Numbers& point) const {
  Scalar element{dtype, 0};
  std::memcpy(&element.bits, &bytes[offset_of(*this, point)], size_of(dtype));
  return element;
}

void Tensor::set(const Numbers& point, const Scalar& element) {
  std::memcpy(&bytes[offset_of(*this, point)], &element.bits, size_of(dtype));
}

std::int64_t Tensor::count() const { return product_of(sizes); }

} // namespace ingot::compiler

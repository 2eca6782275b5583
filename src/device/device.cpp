#include "device/device.hpp"

#include "base/error.hpp"

namespace ingot::device {

EncodedTensorMap Device::encode(const TensorMapShape& /*shape*/) {
  fail(Fault::package, "device ", info_.name, " has no tensor maps");
}

std::unique_ptr<Graph> Device::build_graph(std::span<const Launch> /*nodes*/, std::span<const Edge> /*edges*/) {
  fail(Fault::internal, "device ", info_.name, " has no graphs");
}

} // namespace ingot::device

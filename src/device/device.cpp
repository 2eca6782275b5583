#include "device/device.hpp"

#include "base/error.hpp"
#include "device/timer.hpp"

namespace ingot::device {

EncodedTensorMap Device::encode(const TensorMapShape& /*shape*/) {
  fail(Fault::package, "device ", info_.name, " has no tensor maps");
}

std::unique_ptr<Graph> Device::build_graph(std::span<const Launch> /*nodes*/, std::span<const Edge> /*edges*/,
                                           Patcher /*patcher*/, Stream /*stream*/) {
  fail(Fault::internal, "device ", info_.name, " has no graphs");
}

std::unique_ptr<Timer> Device::make_timer() { return std::make_unique<Timer>(); }

std::unique_ptr<Graph> Device::build_flow(std::span<const FlowNode> /*nodes*/) {
  fail(Fault::internal, "device ", info_.name, " has no graphs");
}

} // namespace ingot::device

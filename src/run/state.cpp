#include "run/state.hpp"

namespace ingot::run {

State::State(Environment& environment, const Manifest& manifest)
    : environment_(environment), fence_(environment.device.make_fence()) {
  for (const Weight& weight : manifest.weights) {
    table_.extents.emplace_back();
    if (weight.state) {
      table_.extents.back() = {memory_.emplace_back(environment.device, weight.bytes).data(), weight.bytes};
      bytes_ += weight.bytes;
    }
  }
  environment_.counters.state_bytes += bytes_;
}

State::~State() { environment_.counters.state_bytes -= bytes_; }

void State::reset(std::size_t index, const WeightTable& first_values, device::Stream stream) {
  const device::Extent& extent = table_.extents[index];
  if (extent.data == nullptr) {
    return;
  }
  if (const std::byte* first = first_values.extents[index].data) {
    environment_.device.copy({extent.data, first, extent.bytes}, stream);
  } else {
    fill(environment_.device, extent, 0, stream);
  }
}

} // namespace ingot::run

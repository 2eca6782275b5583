#include "run/graph_builder.hpp"

#include "base/exit.hpp"

namespace ingot::run {

void GraphBuilder::start(device::Device& device, std::function<void(device::Stream)> build) {
  // Where no thread can be had, this is deferred, which poll() takes for a failure.
  result_ = std::async([&device, build = std::move(build), &mutex = exit_mutex()] {
    const std::shared_lock lock(mutex, std::try_to_lock);
    if (!lock) {
      return State::failed;
    }
    try {
      const device::Scope scope(device);
      const device::Stream stream = device.background().stream;
      build(stream);
      device.synchronize(stream);
      return State::built;
    } catch (const std::exception&) {
      return State::failed;
    }
  });
}

GraphBuilder::State GraphBuilder::poll() {
  if (!result_.valid()) {
    return State::idle;
  }
  const std::future_status status = result_.wait_for(std::chrono::seconds(0));
  if (status == std::future_status::deferred) {
    result_ = {};
    return State::failed;
  }
  return status == std::future_status::ready ? result_.get() : State::busy;
}

} // namespace ingot::run

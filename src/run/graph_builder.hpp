#pragma once

#include <functional>
#include <future>

#include "device/device.hpp"

namespace ingot::run {

/// Builds one graph at a time on a thread of its own, so that no call waits for that. Its destructor does wait.
class GraphBuilder {
public:
  enum class State : std::uint8_t { idle, busy, built, failed };

  /// `build` gets a stream, whose work is waited for too. An error only fails the build: calls can do without a graph.
  void start(device::Device& device, std::function<void(device::Stream)> build);
  /// After `built` or `failed` it is idle again.
  State poll();

private:
  std::future<State> result_;
};

} // namespace ingot::run

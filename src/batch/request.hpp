#pragma once

#include <ingot/ingot.h>

#include <exception>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "run/state.hpp"

namespace ingot::batch {

/// For a tensor whose sizes have been checked.
inline std::int64_t bytes_of(const ingot_tensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.ndim, std::int64_t{tensor.dtype.bits / 8},
                         std::multiplies());
}

/// One caller's inputs on their way through a batch, and then its outputs.
struct Request {
  /// Sets `data`, and `device` unless that is the host, for an output of the given dtype and sizes. With no data, the
  /// output is left out. What it throws fails this request alone. A batcher calls it on the request's own thread.
  using Place = std::function<void(std::size_t index, ingot_tensor& output)>;

  /// Each tensor is in host memory or on the model's device, and is ready.
  std::span<const ingot_value> inputs;
  Place place;
  run::State* state = nullptr;

  /// Tensors are row-major.
  std::vector<ingot_value> outputs;
  std::size_t variant = 0;
  std::exception_ptr error;

  /// Requests can share a call only if their keys are equal.
  std::string key;
  /// For each input that holds lengths or offsets, its checked values.
  std::vector<std::vector<std::int64_t>> bounds;

  /// Makes room for that many outputs.
  void expect(std::size_t count) {
    outputs.assign(count, {});
    shapes_.assign(count, {});
  }
  void place_output(std::size_t index, ingot_dtype dtype, std::vector<std::int64_t> sizes) {
    const std::vector<std::int64_t>& shape = shapes_[index] = std::move(sizes);
    const auto rank = static_cast<std::int32_t>(shape.size());
    outputs[index] = {INGOT_TENSOR,
                      {.tensor = {nullptr, {INGOT_DEVICE_CPU, 0}, rank, dtype, shape.data(), nullptr, 0}}};
    place(index, outputs[index].as.tensor);
  }

private:
  std::vector<std::vector<std::int64_t>> shapes_;
};

} // namespace ingot::batch

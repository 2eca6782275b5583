#pragma once

// Attention and convolution as graphs of cuDNN's operations.

#include <deque>
#include <optional>
#include <vector>

#include "library/cudnn.hpp"
#include "library/cudnn_descriptor.hpp"

namespace ingot::library::dnn {

/// A tensor that the graph takes from the host by value.
struct Constant {
  std::int64_t id;
  float value;
};

/// Tensor i of the shape has the id i + 1.
struct Operations {
  std::deque<Descriptor> owned;
  std::vector<void*> ops;
  std::vector<Constant> constants;
};

/// Empty when the library refuses some part.
std::optional<Operations> describe(const Api& api, const CudnnShape& shape);

} // namespace ingot::library::dnn

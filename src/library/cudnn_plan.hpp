#pragma once

#include <optional>

#include "library/cudnn_graph.hpp"

namespace ingot::library::dnn {

struct Plan {
  Operations operations; ///< `owned` keeps all that `descriptor` refers to
  void* descriptor = nullptr;
};

/// Builds plans for one card, given by a handle or, where there is no GPU, by a descriptor of kind kCard.
/// For one thread at a time.
class Planner {
public:
  Planner(const Api& api, void* handle, const Descriptor* card) : api_(api), handle_(handle), card_(card) {}

  /// The first engine that cuDNN suggests which keeps PyTorch's precision and fits the workspace.
  [[nodiscard]] std::optional<Plan> plan(const CudnnShape& shape) const;

private:
  [[nodiscard]] std::vector<Descriptor> suggestions(const Descriptor& graph) const;
  [[nodiscard]] bool is_precise(const Descriptor& config) const;

  const Api& api_;
  void* handle_;
  const Descriptor* card_;
};

} // namespace ingot::library::dnn

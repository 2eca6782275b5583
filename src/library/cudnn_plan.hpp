#pragma once

#include <map>
#include <memory>
#include <optional>

#include "library/cudnn_graph.hpp"

namespace ingot::library::dnn {

struct Plan {
  Operations operations; ///< `owned` keeps all that `descriptor` refers to
  std::shared_ptr<const Descriptor> kernels;
  void* descriptor = nullptr;
};

/// Builds plans for one card, given by a handle or, where there is no GPU, by a descriptor of kind kCard.
/// Attentions that differ only in their batch and lengths share compiled kernels. For one thread at a time.
class Planner {
public:
  Planner(const Api& api, void* handle, const Descriptor* card) : api_(api), handle_(handle), card_(card) {}

  /// The first engine that cuDNN suggests which keeps PyTorch's precision and fits the workspace.
  std::optional<Plan> plan(const CudnnShape& shape);

private:
  [[nodiscard]] std::vector<Descriptor> suggestions(const Descriptor& graph) const;
  [[nodiscard]] bool is_precise(const Descriptor& config) const;
  std::shared_ptr<const Descriptor> kernel_cache(const CudnnShape& shape, const Descriptor& graph);

  const Api& api_;
  void* handle_;
  const Descriptor* card_;
  std::map<CudnnShape, std::weak_ptr<const Descriptor>> caches_;
};

} // namespace ingot::library::dnn

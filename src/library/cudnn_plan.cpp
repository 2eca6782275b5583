#include "library/cudnn_plan.hpp"

#include "library/routines.hpp"

namespace ingot::library::dnn {
namespace {

constexpr std::size_t kSuggestions = 16;

/// What stays of attention's shape when the sizes that follow a request are left out.
CudnnShape family_of(CudnnShape shape) {
  for (CudnnTensor& tensor : shape.tensors) {
    tensor = {{tensor.sizes[1], tensor.sizes[3]}, {}, tensor.alignment};
  }
  shape.scale = 0;
  return shape;
}

} // namespace

std::vector<Descriptor> Planner::suggestions(const Descriptor& graph) const {
  Descriptor heuristic(api_, kHeuristic);
  heuristic.set(kHeuristicGraph, graph).set(kHeuristicMode, kTypeHeuristicMode, kHeuristicA);
  if (!(card_ != nullptr ? heuristic.set(kHeuristicCard, *card_) : heuristic).finalize()) {
    return {};
  }
  std::vector<Descriptor> configs;
  std::array<void*, kSuggestions> handles{};
  for (void*& handle : handles) {
    handle = configs.emplace_back(api_, kConfig).get();
  }
  const std::size_t found = heuristic.read(kHeuristicResults, kTypeDescriptor, std::span<void*>(handles)).size();
  configs.erase(configs.begin() + static_cast<std::ptrdiff_t>(found), configs.end());
  return configs;
}

bool Planner::is_precise(const Descriptor& config) const {
  const Descriptor engine(api_, kEngine);
  void* handle = engine.get();
  std::array<int, 16> notes{};
  return !config.read(kConfigEngine, kTypeDescriptor, std::span(&handle, 1)).empty() &&
         std::ranges::none_of(engine.read(kEngineNotes, kTypeNote, std::span<int>(notes)), [](int note) {
           return note == kNoteNarrowsInputs || note == kNoteNarrowSums || note == kNoteUnrepeatable;
         });
}

std::shared_ptr<const Descriptor> Planner::kernel_cache(const CudnnShape& shape, const Descriptor& graph) {
  std::erase_if(caches_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const Descriptor>& known = caches_[family_of(shape)];
  std::shared_ptr<const Descriptor> cache = known.lock();
  if (!cache) {
    if (Descriptor made(api_, kKernelCache); made.set(kKernelCacheGraph, graph).finalize()) {
      known = cache = std::make_shared<const Descriptor>(std::move(made));
    }
  }
  return cache;
}

std::optional<Plan> Planner::plan(const CudnnShape& shape) {
  std::optional<Operations> operations = describe(api_, shape);
  if (!operations) {
    return std::nullopt;
  }
  // Only so can plans share kernels. It would rule out the best engines for convolution, which come compiled.
  const bool dynamic = shape.kind == CudnnCall::Kind::attention;
  Descriptor& graph = operations->owned.emplace_back(api_, kGraph);
  graph.set_all(kGraphOps, kTypeDescriptor, std::span<void* const>(operations->ops))
      .set(kGraphDynamic, kTypeBoolean, dynamic);
  if (!(card_ != nullptr ? graph : graph.set(kGraphHandle, kTypeHandle, handle_)).finalize()) {
    return std::nullopt;
  }
  const std::shared_ptr<const Descriptor> kernels = dynamic ? kernel_cache(shape, graph) : nullptr;
  for (Descriptor& config : suggestions(graph)) {
    Descriptor built(api_, kPlan);
    built.set(kPlanConfig, config);
    card_ != nullptr ? built.set(kPlanCard, *card_) : built.set(kPlanHandle, kTypeHandle, handle_);
    if (kernels) {
      built.set(kPlanKernelCache, *kernels);
    }
    std::int64_t workspace = 0;
    if (is_precise(config) && built.finalize() &&
        !built.read(kPlanWorkspace, kTypeInt64, std::span(&workspace, 1)).empty() && workspace <= kWorkspaceBytes) {
      operations->owned.push_back(std::move(config));
      void* descriptor = operations->owned.emplace_back(std::move(built)).get();
      return Plan{std::move(*operations), kernels, descriptor};
    }
  }
  return std::nullopt;
}

} // namespace ingot::library::dnn

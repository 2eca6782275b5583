#include "library/cudnn_plan.hpp"

#include "library/routines.hpp"

namespace ingot::library::dnn {
namespace {

constexpr std::size_t kSuggestions = 16;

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

std::optional<Plan> Planner::plan(const CudnnShape& shape) const {
  std::optional<Operations> operations = describe(api_, shape);
  if (!operations) {
    return std::nullopt;
  }
  // No kernel cache: with one, cuDNN 9.19 gives every later attention the code and the grid of the first one's sizes.
  Descriptor& graph = operations->owned.emplace_back(api_, kGraph);
  graph.set_all(kGraphOps, kTypeDescriptor, std::span<void* const>(operations->ops));
  if (!(card_ != nullptr ? graph : graph.set(kGraphHandle, kTypeHandle, handle_)).finalize()) {
    return std::nullopt;
  }
  for (Descriptor& config : suggestions(graph)) {
    Descriptor built(api_, kPlan);
    built.set(kPlanConfig, config);
    card_ != nullptr ? built.set(kPlanCard, *card_) : built.set(kPlanHandle, kTypeHandle, handle_);
    std::int64_t workspace = 0;
    if (is_precise(config) && built.finalize() &&
        !built.read(kPlanWorkspace, kTypeInt64, std::span(&workspace, 1)).empty() && workspace <= kWorkspaceBytes) {
      operations->owned.push_back(std::move(config));
      void* descriptor = operations->owned.emplace_back(std::move(built)).get();
      return Plan{std::move(*operations), descriptor};
    }
  }
  return std::nullopt;
}

} // namespace ingot::library::dnn

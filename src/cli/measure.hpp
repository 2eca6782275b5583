#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/call.hpp"
#include "run/profiler.hpp"

namespace ingot::cli {

/// What one step costs in a call, over all the times that it runs there.
struct StepCost {
  run::Sample total; ///< its time is the median over the calls
  std::size_t runs = 0;
};

/// It points into the model.
struct Measurement {
  const Variant* variant = nullptr;
  std::size_t variant_index = 0;
  std::size_t calls = 0;
  double call_microseconds = 0; ///< the median of whole calls, as they are served
  double empty_step_microseconds = 0;
  std::vector<run::Sample> typical; ///< the steps of the call whose sum of times is the median
  std::map<const Step*, StepCost> costs;

  /// 0 for a step that did not run.
  [[nodiscard]] double microseconds(const Step& step) const;
};

Measurement measure(const Model& model, Call& call, const Options& options);

} // namespace ingot::cli

#pragma once

#include <functional>
#include <vector>

#include "plan/plan.hpp"

namespace ingot::cli {

/// A variant's steps, but for assertions, and which must wait for which.
struct Flow {
  struct Node {
    const Step* step = nullptr;       ///< null where all earlier steps must be done before any later one starts
    std::vector<std::size_t> parents; ///< all lower
    std::vector<std::size_t> repeats; ///< of a loop's first node: the nodes that lead back to it
    const char* label = "";           ///< of the first node on a side of a branch or in a loop
  };
  std::vector<Node> nodes;
};

/// It points into the variant.
Flow make_flow(const Variant& variant);

/// The nodes, in order, of the path with the greatest sum of `cost`. Loops are not followed back.
std::vector<std::size_t> critical_path(const Flow& flow, const std::function<double(const Step&)>& cost);

} // namespace ingot::cli

#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "device/device.hpp"

namespace ingot::run {

/// See ingot_load_options.
struct Options {
  std::optional<device::Id> device;
  std::vector<std::string> weights;
  bool graphs = true;
  bool reuse = true;
  bool map_weights = false;
  std::size_t max_graphs = 64;
  std::size_t max_contexts = 16;
  std::int64_t max_memory = std::numeric_limits<std::int64_t>::max();
};

/// See ingot_stats.
struct Counters {
  using Counter = std::atomic<std::int64_t>;
  Counter calls;
  Counter graph_replays;
  Counter graph_patches;
  Counter graph_builds;
  Counter patched_nodes;
  Counter direct_launches;
  Counter graphs;
  Counter contexts;
  Counter weight_bytes;
  Counter state_bytes;
  Counter arena_bytes;
  Counter graph_bytes;
  Counter charged_bytes; ///< the last two together, which `max_memory` bounds
};

class Communicators;
class Profiler;

/// What all parts of one model share.
struct Environment {
  device::Device& device;
  Options options;
  Counters counters;
  Profiler* profiler = nullptr;
  const Communicators* communicators = nullptr;
};

} // namespace ingot::run

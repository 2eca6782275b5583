#include "run/graph_cache.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace ingot::run {
namespace {

/// With this many hits, a graph's size counts as one that will come again.
constexpr std::uint64_t kSettledHits = 3;
/// Patching a node costs more than launching it. Up to this many, a graph's parallel branches make up for that.
constexpr std::size_t kFewPatches = 16;

bool is_worth_patching(const SegmentGraph& graph, const BoundSegment& segment) {
  const std::size_t nodes = segment.launches.size();
  return nodes <= kFewPatches || graph.differences(segment) <= std::max(kFewPatches, nodes * 3 / 4);
}

bool calls_library(const BoundSegment& segment) {
  return std::ranges::count(segment.launches, device::Launch::Kind::library, &device::Launch::kind) != 0;
}

/// A hash of all that is dear to patch.
std::uint64_t grid_key_of(const BoundSegment& segment) {
  std::uint64_t key = 0;
  for (const device::Launch& launch : segment.launches) {
    const std::uint64_t code = device::to_word(launch.function) + device::to_word(launch.routine.get());
    const std::uint64_t grid =
        launch.grid[0] + (std::uint64_t{launch.grid[1]} << 32U) + (std::uint64_t{launch.grid[2]} << 48U);
    key = extend_hash(extend_hash(key, code), grid);
  }
  return key;
}

} // namespace

bool GraphCache::Misses::note(std::uint64_t key) {
  const bool frequent = std::ranges::count(std::span(keys_).first(std::min(count_, keys_.size())), key) >= 2;
  keys_[count_++ % keys_.size()] = key;
  return frequent;
}

bool GraphCache::knows(std::uint64_t size_key) const {
  return std::ranges::count(entries_, size_key, &Entry::size_key) != 0;
}

bool GraphCache::launch(Environment& environment, const BoundSegment& segment,
                        const std::shared_ptr<const schedule::Dag>& dag, std::uint64_t size_key, device::Stream stream,
                        bool may_capture) {
  if (segment.launches.size() <= SegmentGraph::kDirectSteps) {
    return false;
  }
  const Request request{environment, segment, dag, size_key, stream, may_capture};
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.size_key == size_key && entry.graph->accepts(segment, *dag, may_capture);
  });
  if (found == entries_.end()) {
    return SegmentGraph::pays(segment, may_capture) &&
           (environment.device.patches_graphs() ? launch_new_size(request) : launch_unpatched(request));
  }
  // One whole graph replays faster than pieces, which go back to serving the sizes that pass.
  if (++found->hits >= kSettledHits && found->graph->in_pieces() && has_room(request)) {
    found->size_key = ~size_key;
    found->hits = 0;
    return build(request, true);
  }
  patch(request, *found);
  return true;
}

bool GraphCache::has_room(const Request& request) const {
  const Environment& environment = request.environment;
  return entries_.size() < environment.options.max_graphs &&
         SegmentGraph::cost(request.segment) <= environment.options.max_memory - environment.counters.charged_bytes;
}

// Where graphs can't be patched, one is worth building only for sizes and addresses that keep coming back.
bool GraphCache::launch_unpatched(const Request& request) {
  std::erase_if(entries_, [](const Entry& entry) { return entry.graph->obsolete(); });
  std::uint64_t key = grid_key_of(request.segment);
  for (const device::Launch& launch : request.segment.launches) {
    if (launch.kind == device::Launch::Kind::kernel && launch.function->kernel().cooperative) {
      return false; // Such a graph's nodes have no launch attributes.
    }
    key = std::accumulate(launch.args.begin(), launch.args.end(), key, extend_hash);
  }
  return sizes_.note(key) && build(request, true);
}

bool GraphCache::launch_new_size(const Request& request) {
  std::erase_if(entries_, [](const Entry& entry) { return entry.graph->obsolete(); });
  const std::uint64_t grid_key = grid_key_of(request.segment);
  Entry* entry = choose_to_patch(request, grid_key);
  const bool frequent_size = sizes_.note(request.size_key);
  const bool frequent_grids = (entry == nullptr || entry->grid_key != grid_key) && grids_.note(grid_key);
  const bool frequent = frequent_size || frequent_grids;
  const bool room = has_room(request);
  if (entry != nullptr && !frequent && !is_worth_patching(*entry->graph, request.segment)) {
    return false;
  }
  if (entry != nullptr && !(frequent && room)) {
    entry->size_key = request.size_key;
    entry->grid_key = grid_key;
    entry->hits = frequent_size ? kSettledHits : 0;
    patch(request, *entry);
    return true;
  }
  // A library picks other kernels for other sizes, so a graph with its calls serves only its own size.
  const bool library = calls_library(request.segment);
  if (!frequent && !entries_.empty() && (!room || library)) {
    return false;
  }
  return build(request, frequent_size || library || request.size_key == 0);
}

GraphCache::Entry* GraphCache::choose_to_patch(const Request& request, std::uint64_t grid_key) {
  const auto rank = [&](const Entry& entry) {
    return std::tuple(entry.grid_key != grid_key, entry.hits >= kSettledHits, entry.used);
  };
  Entry* best = nullptr;
  for (Entry& entry : entries_) {
    if ((best == nullptr || rank(entry) < rank(*best)) &&
        entry.graph->accepts(request.segment, *request.dag, request.may_capture)) {
      best = &entry;
    }
  }
  return best;
}

bool GraphCache::build(const Request& request, bool for_one_size) {
  Counters& counters = request.environment.counters;
  Charge charge(counters.charged_bytes, counters.graph_bytes);
  if (!charge.raise_to(SegmentGraph::cost(request.segment), request.environment.options.max_memory)) {
    return false;
  }
  Entry built{std::make_unique<SegmentGraph>(request.environment, request.segment, request.dag, !for_one_size,
                                             request.may_capture, std::move(charge)),
              request.size_key, grid_key_of(request.segment), 0, for_one_size ? kSettledHits : 0};
  if (entries_.size() >= request.environment.options.max_graphs) {
    entries_.erase(std::ranges::min_element(entries_, {}, &Entry::used));
  }
  run(request, entries_.emplace_back(std::move(built)));
  return true;
}

void GraphCache::patch(const Request& request, Entry& entry) {
  Counters& counters = request.environment.counters;
  if (const std::size_t patched = run(request, entry); patched == 0) {
    ++counters.graph_replays;
  } else {
    ++counters.graph_patches;
    counters.patched_nodes += static_cast<std::int64_t>(patched);
  }
}

std::size_t GraphCache::run(const Request& request, Entry& entry) {
  entry.used = ++clock_;
  try {
    return entry.graph->launch(request.segment, request.stream);
  } catch (...) {
    entries_.erase(entries_.begin() + (&entry - entries_.data()));
    throw;
  }
}

} // namespace ingot::run

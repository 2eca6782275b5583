#include "run/graph_cache.hpp"

#include <algorithm>

namespace ingot::run {
namespace {

/// Launching a graph costs about as much as launching this many steps.
constexpr std::size_t kDirectSteps = 2;

bool calls_library(const BoundSegment& segment) {
  return std::ranges::count(segment.launches, device::Launch::Kind::library, &device::Launch::kind) != 0;
}

} // namespace

bool GraphCache::knows(std::uint64_t key) const { return std::ranges::count(entries_, key, &Entry::key) != 0; }

bool GraphCache::note_miss(std::uint64_t key) {
  const bool frequent = std::ranges::count(std::span(misses_).first(std::min(miss_count_, misses_.size())), key) >= 2;
  misses_[miss_count_++ % misses_.size()] = key;
  return frequent;
}

GraphCache::Entry* GraphCache::choose_to_patch(const BoundSegment& segment, const schedule::Dag& dag) {
  const auto rank = [](const Entry& entry) { return std::pair(entry.kept, entry.used); };
  Entry* best = nullptr;
  for (Entry& entry : entries_) {
    if ((best == nullptr || rank(entry) < rank(*best)) && entry.graph->accepts(segment, dag)) {
      best = &entry;
    }
  }
  return best;
}

std::size_t GraphCache::run(Entry& entry, const BoundSegment& segment, device::Stream stream) {
  entry.used = ++clock_;
  try {
    return entry.graph->launch(segment, stream);
  } catch (...) {
    entries_.erase(entries_.begin() + (&entry - entries_.data()));
    throw;
  }
}

bool GraphCache::launch(Environment& environment, const BoundSegment& segment,
                        const std::shared_ptr<const schedule::Dag>& dag, std::uint64_t key, device::Stream stream) {
  if (segment.launches.size() <= kDirectSteps) {
    return false;
  }
  const auto found = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return entry.key == key && entry.graph->accepts(segment, *dag); });
  Entry* entry = found != entries_.end() ? &*found : nullptr;
  if (entry != nullptr) {
    entry->kept = true;
  } else {
    const bool frequent = note_miss(key);
    const bool room = entries_.size() < environment.options.max_graphs;
    entry = frequent && room ? nullptr : choose_to_patch(segment, *dag);
    if (entry == nullptr) {
      // A library picks other kernels for other sizes, so a graph with its calls serves only its own size.
      if (!frequent && !entries_.empty() && (!room || calls_library(segment))) {
        return false;
      }
      const bool in_pieces = !frequent && key != 0 && !calls_library(segment);
      Entry built{std::make_unique<SegmentGraph>(environment, segment, dag, in_pieces), key, 0, frequent};
      if (!room) {
        entries_.erase(std::ranges::min_element(entries_, {}, &Entry::used));
      }
      run(entries_.emplace_back(std::move(built)), segment, stream);
      return true;
    }
    entry->key = key;
    entry->kept = frequent;
  }
  const std::size_t patched = run(*entry, segment, stream);
  if (patched == 0) {
    ++environment.counters.graph_replays;
  } else {
    ++environment.counters.graph_patches;
    environment.counters.patched_nodes += static_cast<std::int64_t>(patched);
  }
  return true;
}

} // namespace ingot::run

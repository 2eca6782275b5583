#include "run/graph_cache.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace ingot::run {
namespace {

using device::Patcher;

constexpr std::uint64_t kSettledRepeats = 4;
/// A build holds the driver's locks, and so delays the calls beside it by about what it saves in so many.
constexpr std::int64_t kClassMisses = 8;
constexpr std::int64_t kUnpatchedMisses = 3;

std::uint64_t class_key_of(std::span<const device::Launch> launches) {
  std::uint64_t key = 0;
  for (const device::Launch& launch : launches) {
    key = extend_hash(key, device::to_word(launch.function) + static_cast<std::uint64_t>(launch.kind) + 1);
  }
  return key;
}

/// For a device that patches nothing, and whose graphs' nodes have no launch attributes.
std::optional<std::uint64_t> whole_key_of(const BoundSegment& segment) {
  std::uint64_t key = class_key_of(segment.launches);
  for (const device::Launch& launch : segment.launches) {
    if (launch.kind == device::Launch::Kind::kernel && launch.function->kernel().cooperative) {
      return std::nullopt;
    }
    key = std::accumulate(launch.grid.begin(), launch.grid.end(), key, extend_hash);
    key = std::accumulate(launch.args.begin(), launch.args.end(), key, extend_hash);
  }
  return key;
}

} // namespace

std::int64_t GraphCache::note_miss(std::uint64_t key) {
  misses_[miss_count_++ % misses_.size()] = key;
  return std::ranges::count(std::span(misses_).first(std::min(miss_count_, misses_.size())), key);
}

bool GraphCache::knows(std::uint64_t size_key) const {
  return std::ranges::any_of(entries_, [&](const Entry& e) { return e.patcher == Patcher::host && e.key == size_key; });
}

GraphCache::Entry* GraphCache::find(const Request& request, Patcher patcher, std::uint64_t key) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.key == key && entry.patcher == patcher &&
           entry.graph->accepts(request.segment, request.dag, request.may_capture);
  });
  return found == entries_.end() ? nullptr : &*found;
}

bool GraphCache::settles(const device::Device& device, std::uint64_t size_key) {
  repeats_ = std::exchange(last_size_, size_key) == size_key ? repeats_ + 1 : 1;
  return clock_ == 0 || repeats_ >= kSettledRepeats || !device.patches_graphs() || knows(size_key);
}

bool GraphCache::launch_own(const Request& request, std::uint64_t size_key) {
  Entry* own = find(request, Patcher::host, size_key);
  if (own == nullptr && !request.environment.device.patches_graphs()) {
    const std::optional<std::uint64_t> key = whole_key_of(request.segment);
    own = key && note_miss(*key) >= kUnpatchedMisses ? build(request, Patcher::host, size_key) : nullptr;
  } else if (own == nullptr && (clock_ == 0 || repeats_ >= kSettledRepeats)) {
    own = build(request, Patcher::host, size_key);
  }
  return launch(request, own);
}

bool GraphCache::launch_class(const Request& request) {
  if (!request.environment.device.patches_graphs()) {
    return false;
  }
  const std::uint64_t key = class_key_of(request.segment.of(request.part));
  Entry* shared = find(request, Patcher::device, key);
  if (shared == nullptr && note_miss(key) >= kClassMisses) {
    shared = build(request, Patcher::device, key);
  }
  return launch(request, shared);
}

void GraphCache::collect() {
  const GraphBuilder::State state = builder_.poll();
  if (state == GraphBuilder::State::built) {
    entries_.push_back(std::exchange(ordered_, {}));
  } else if (state == GraphBuilder::State::failed) {
    ordered_ = {};
    miss_count_ = 0;
  }
}

GraphCache::Entry* GraphCache::build(const Request& request, Patcher patcher, std::uint64_t key) {
  Environment& environment = request.environment;
  const SegmentGraph::Form form{patcher, request.may_capture, request.part};
  Charge charge(environment.counters.charged_bytes, environment.counters.graph_bytes);
  if (ordered_.graph || !SegmentGraph::pays(request.segment, form) ||
      !charge.raise_to(SegmentGraph::cost(request.part.end - request.part.begin), environment.options.max_memory)) {
    return nullptr;
  }
  Entry entry{std::make_unique<SegmentGraph>(environment, request.segment, request.dag, form, std::move(charge)),
              patcher, key};
  // A capture is safe only while the call that allows it lasts, so that waits until the size has settled.
  const bool now = request.may_wait || entry.graph->captures();
  if (now && !request.may_wait && repeats_ < kSettledRepeats) {
    return nullptr;
  }
  ++clock_;
  repeats_ = patcher == Patcher::host ? 0 : repeats_;
  if (is_full(request)) {
    // Every graph must be earned anew, or more classes than graphs would cost a build for each call.
    miss_count_ = 0;
    entries_.erase(std::ranges::min_element(entries_, {}, &Entry::used));
  }
  if (now) {
    entry.graph->build(*request.dag, request.stream);
    return &entries_.emplace_back(std::move(entry));
  }
  builder_.start(environment.device,
                 [graph = entry.graph.get(), dag = request.dag](device::Stream stream) { graph->build(*dag, stream); });
  ordered_ = std::move(entry);
  return nullptr;
}

bool GraphCache::anticipate(const Request& request) {
  const std::uint64_t key = class_key_of(request.segment.of(request.part));
  return !is_full(request) && find(request, Patcher::device, key) == nullptr &&
         build(request, Patcher::device, key) != nullptr;
}

bool GraphCache::launch(const Request& request, Entry* entry) {
  Counters& counters = request.environment.counters;
  if (entry == nullptr) {
    return false;
  }
  const bool fresh = std::exchange(entry->used, ++clock_) == 0;
  try {
    const std::size_t patched = entry->graph->launch(request.segment, request.stream);
    counters.graph_replays += patched == 0 && !fresh ? 1 : 0;
    counters.graph_patches += patched != 0 ? 1 : 0;
    counters.patched_nodes += static_cast<std::int64_t>(patched);
  } catch (...) {
    entries_.erase(entries_.begin() + (entry - entries_.data()));
    throw;
  }
  return true;
}

} // namespace ingot::run

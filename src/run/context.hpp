#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "run/charge.hpp"
#include "run/frame.hpp"

namespace ingot::run {

class ContextPool;

/// What one call in flight has to itself: an arena, and a frame for each program that has run in it.
class Context {
public:
  Context(Environment& environment, ContextPool& pool, const device::Queue& queue);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  /// Waits for its work.
  ~Context();

  Frame& frame(const Program& program);
  [[nodiscard]] device::Fence& fence() { return *fence_; }

private:
  friend class ContextPool;

  void reserve(std::int64_t bytes, Progress progress);
  /// Returns whether that freed anything.
  bool drop_graphs();
  [[nodiscard]] bool shared() const { return queue_.capture == 0; }
  [[nodiscard]] bool idle() const { return !busy_; }

  Environment& environment_;
  ContextPool& pool_;
  std::unique_ptr<device::Fence> fence_;
  Charge charge_;
  std::unique_ptr<device::Arena> arena_;
  std::unordered_map<const Program*, Frame> frames_;
  device::Queue queue_; ///< of its last call
  bool busy_ = false;
  bool waiting_ = false;  ///< for memory that other calls hold
  bool given_up_ = false; ///< its call starts again in another
};

/// Lends contexts to calls. A stream gets back the context that it last had, which needs no waiting; other streams
/// get their own, up to a bound. Thread-safe; needs a Scope.
///
/// A caller's capture gets contexts of its own, which last as long as its graph, since that holds addresses in their
/// arenas.
///
/// When memory is short, in the budget or on the device, the pool makes do with fewer contexts and calls take turns.
class ContextPool {
public:
  /// One context for the length of a call.
  class Lease {
  public:
    Lease(ContextPool& pool, const device::Queue& queue);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    Context* operator->() const { return &context_; }

  private:
    ContextPool& pool_;
    Context& context_;
  };

  /// While one exists no call runs, and the work of all earlier ones is done.
  class Pause {
  public:
    explicit Pause(ContextPool& pool);
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { pool_.resume(); }

  private:
    ContextPool& pool_;
  };

  explicit ContextPool(Environment& environment)
      : environment_(environment), limit_(environment.options.max_contexts) {}

  /// While no call is in progress: the caller's graphs, which the pool must outlive.
  [[nodiscard]] device::CallerGraphs graphs() const;

  /// Calls `body` with a lease; and again with another, if other calls held the memory that it needed to begin.
  template <class Body> void run(const device::Queue& queue, Body body) {
    for (;;) {
      try {
        const Lease lease(*this, queue);
        body(lease);
        return;
      } catch (const Crowded&) { // NOLINT(bugprone-empty-catch): the pool now has one context less.
      }
    }
  }

private:
  friend class Context;
  struct Crowded : std::exception {}; ///< not an Error, so that nothing on its way takes it for a failure
  using Contexts = std::vector<std::unique_ptr<Context>>;

  /// For a context that could not grow when `drops_` was `seen`. Returns whether to try again, or throws Crowded.
  bool make_room(Context& context, Progress progress, std::uint64_t seen);
  /// Frees a context, and keeps another from taking its place for a while.
  void drop(Contexts::iterator position);
  Context& acquire(const device::Queue& queue);
  Context* find(const device::Queue& queue);
  Context* find_captured(const device::Queue& queue);
  /// Frees the contexts of graphs that are gone, and returns whether there were any.
  bool drop_unused_captures();
  void release(Context& context) noexcept;
  void resume() noexcept;

  Environment& environment_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Contexts contexts_; ///< that streams share
  Contexts captured_;
  std::size_t limit_;           ///< of shared contexts: `max_contexts`, or fewer while memory is short
  std::size_t short_calls_ = 0; ///< since the limit was lowered
  std::atomic<std::uint64_t> drops_ = 0;
  std::size_t busy_ = 0;
  std::size_t waiting_ = 0;
  bool paused_ = false;
};

} // namespace ingot::run

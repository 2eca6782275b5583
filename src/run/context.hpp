#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "run/frame.hpp"

namespace ingot::run {

class ContextPool;

/// What one call in flight has to itself: an arena, and a frame for each program that has run in it.
class Context {
public:
  Context(Environment& environment, ContextPool& pool);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  /// Waits for its work.
  ~Context();

  Frame& frame(const Program& program);
  [[nodiscard]] device::Fence& fence() { return *fence_; }

private:
  friend class ContextPool;

  void reserve(std::int64_t bytes);

  Environment& environment_;
  ContextPool& pool_;
  std::unique_ptr<device::Fence> fence_;
  std::unique_ptr<device::Arena> arena_;
  std::unordered_map<const Program*, Frame> frames_;
  device::Queue queue_; ///< of its last call
  bool busy_ = false;
};

/// Lends contexts to calls. A stream gets back the context that it last had, which needs no waiting; other streams
/// get their own, up to a bound. Thread-safe; needs a Scope.
///
/// A context that a caller's capture has used stays with that capture until the model is destroyed, since the caller's
/// graph holds addresses in its arena.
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

  explicit ContextPool(Environment& environment) : environment_(environment) {}

  /// Frees the contexts that no call is using, and returns whether there were any.
  bool drop_idle();

private:
  Context& acquire(const device::Queue& queue);
  Context* find(const device::Queue& queue);
  void release(Context& context) noexcept;
  void resume() noexcept;

  Environment& environment_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::unique_ptr<Context>> contexts_;
  std::size_t busy_ = 0;
  bool paused_ = false;
};

} // namespace ingot::run

#include "run/context.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace ingot::run {

Context::Context(Environment& environment, ContextPool& pool)
    : environment_(environment), pool_(pool), fence_(environment.device.make_fence()),
      arena_(environment.device.make_arena()) {
  ++environment_.counters.contexts;
}

Context::~Context() {
  const device::Scope scope(environment_.device);
  try {
    fence_->wait();
  } catch (...) { // NOLINT(bugprone-empty-catch): a lost context has no work left.
  }
  environment_.counters.arena_bytes -= arena_->extent().bytes;
  --environment_.counters.contexts;
}

Frame& Context::frame(const Program& program) {
  const auto reserve_bytes = [this](std::int64_t bytes) { reserve(bytes); };
  return frames_.try_emplace(&program, program, environment_, *arena_, reserve_bytes).first->second;
}

void Context::reserve(std::int64_t bytes) {
  const std::int64_t before = arena_->extent().bytes;
  if (bytes <= before) {
    return;
  }
  Counters::Counter& held = environment_.counters.arena_bytes;
  const std::int64_t limit = environment_.options.max_memory;
  for (;;) {
    // Counted first, so that two threads can't both take the last of the budget.
    const std::int64_t total = held += bytes - before;
    try {
      if (total > limit) {
        fail(Fault::device, "out of memory: the call needs ", bytes, " bytes for temporaries and other calls hold ",
             total - bytes, ", but max_memory is ", limit);
      }
      arena_->grow(bytes);
      held += arena_->extent().bytes - bytes;
      return;
    } catch (const Error&) {
      held -= bytes - before;
      if (bytes > limit || !pool_.drop_idle()) {
        throw;
      }
    }
  }
}

ContextPool::Lease::Lease(ContextPool& pool, const device::Queue& queue) : pool_(pool), context_(pool.acquire(queue)) {
  try {
    context_.fence().order(queue);
  } catch (...) {
    pool_.release(context_);
    throw;
  }
}

ContextPool::Lease::~Lease() {
  context_.fence().mark(context_.queue_);
  pool_.release(context_);
}

ContextPool::Pause::Pause(ContextPool& pool) : pool_(pool) {
  std::unique_lock lock(pool.mutex_);
  pool.changed_.wait(lock, [&] { return !pool.paused_; });
  pool.paused_ = true;
  pool.changed_.wait(lock, [&] { return pool.busy_ == 0; });
  try {
    for (const auto& context : pool.contexts_) {
      context->fence().wait();
    }
  } catch (...) {
    lock.unlock();
    pool.resume();
    throw;
  }
}

Context* ContextPool::find(const device::Queue& queue) {
  std::size_t shared = 0;
  for (const auto& context : contexts_) {
    if (!context->busy_ && context->queue_.id == queue.id && context->queue_.capture == queue.capture) {
      return context.get();
    }
    shared += context->queue_.capture == 0 ? 1 : 0;
  }
  if (queue.capture == 0) {
    const auto idle = [](const auto& context) { return !context->busy_ && context->queue_.capture == 0; };
    auto found = std::ranges::find_if(contexts_, [&](const auto& it) { return idle(it) && it->fence().passed(); });
    if (found == contexts_.end() && shared >= environment_.options.max_contexts) {
      found = std::ranges::find_if(contexts_, idle);
      if (found == contexts_.end()) {
        return nullptr;
      }
    }
    if (found != contexts_.end()) {
      // To the back, so that streams without a context take turns on all of them.
      std::rotate(found, found + 1, contexts_.end());
      return contexts_.back().get();
    }
  }
  return contexts_.emplace_back(std::make_unique<Context>(environment_, *this)).get();
}

Context& ContextPool::acquire(const device::Queue& queue) {
  std::unique_lock lock(mutex_);
  Context* context = nullptr;
  changed_.wait(lock, [&] {
    context = paused_ ? nullptr : find(queue);
    return context != nullptr;
  });
  context->busy_ = true;
  context->queue_ = queue;
  ++busy_;
  return *context;
}

void ContextPool::release(Context& context) noexcept {
  const std::scoped_lock lock(mutex_);
  context.busy_ = false;
  --busy_;
  changed_.notify_all();
}

void ContextPool::resume() noexcept {
  const std::scoped_lock lock(mutex_);
  paused_ = false;
  changed_.notify_all();
}

bool ContextPool::drop_idle() {
  const std::scoped_lock lock(mutex_);
  changed_.notify_all();
  return std::erase_if(contexts_, [](const auto& it) { return !it->busy_ && it->queue_.capture == 0; }) != 0;
}

} // namespace ingot::run

#include "run/context.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/interrupt.hpp"

namespace ingot::run {

namespace {

/// After this many calls on fewer contexts, the pool tries again: the sizes that filled the memory may have passed.
constexpr std::size_t kShortCalls = 4096;

} // namespace

Context::Context(Environment& environment, ContextPool& pool, const device::Queue& queue)
    : environment_(environment), pool_(pool), fence_(environment.device.make_fence()),
      charge_(environment.counters.charged_bytes, environment.counters.arena_bytes),
      arena_(environment.device.make_arena()), queue_(queue) {
  if (!shared()) {
    arena_->keep_addresses();
  }
  ++environment_.counters.contexts;
}

Context::~Context() {
  const device::Scope scope(environment_.device);
  try {
    fence_->wait();
  } catch (...) { // NOLINT(bugprone-empty-catch): a lost context has no work left.
  }
  --environment_.counters.contexts;
}

Frame& Context::frame(const Program& program) {
  const auto reserve_bytes = [this](std::int64_t bytes, Progress progress) { reserve(bytes, progress); };
  return frames_.try_emplace(&program, program, environment_, *arena_, reserve_bytes).first->second;
}

void Context::reserve(std::int64_t bytes, Progress progress) {
  if (bytes <= arena_->extent().bytes) {
    return;
  }
  const std::int64_t wanted = arena_->rounded(bytes);
  const std::int64_t limit = arena_->rounded(environment_.options.max_memory);
  const bool possible = wanted <= std::min(limit, environment_.device.info().total_memory);
  for (;;) {
    const std::uint64_t seen = pool_.drops_;
    try {
      if (!charge_.raise_to(wanted, limit)) {
        fail(Fault::device, "out of memory: the call needs ", bytes, " bytes for temporaries and other calls hold ",
             environment_.counters.arena_bytes - arena_->extent().bytes, ", but max_memory is ",
             environment_.options.max_memory);
      }
      arena_->grow(bytes);
      return;
    } catch (const Error&) {
      charge_.lower_to(arena_->extent().bytes);
      if (!possible || !(pool_.make_room(*this, progress, seen) || drop_graphs())) {
        throw;
      }
    }
  }
}

bool Context::drop_graphs() {
  bool any = false;
  for (auto& [program, frame] : frames_) {
    any |= frame.drop_graphs();
  }
  return any;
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
  wait_interruptibly(pool.changed_, lock, [&] { return !pool.paused_; });
  pool.paused_ = true;
  try {
    wait_interruptibly(pool.changed_, lock, [&] { return pool.busy_ == 0; });
    for (const auto& context : pool.contexts_) {
      context->fence().wait();
    }
    if (std::ranges::any_of(pool.captured_, [](const auto& it) { return it->fence().graphs().alive(); })) {
      pool.environment_.device.drain();
    }
  } catch (...) {
    if (lock) {
      lock.unlock();
    }
    pool.resume();
    throw;
  }
}

device::CallerGraphs ContextPool::graphs() const {
  device::CallerGraphs all;
  for (const auto& context : captured_) {
    all.add(context->fence().graphs());
  }
  return all;
}

bool ContextPool::drop_unused_captures() {
  return std::erase_if(captured_, [](const auto& it) { return it->idle() && !it->fence().graphs().alive(); }) != 0;
}

Context* ContextPool::find_captured(const device::Queue& queue) {
  for (const auto& context : captured_) {
    if (context->idle() && context->queue_.id == queue.id && context->queue_.capture == queue.capture) {
      return context.get();
    }
  }
  drop_unused_captures();
  return captured_.emplace_back(std::make_unique<Context>(environment_, *this, queue)).get();
}

Context* ContextPool::find(const device::Queue& queue) {
  if (queue.capture != 0) {
    return find_captured(queue);
  }
  for (const auto& context : contexts_) {
    if (context->idle() && context->queue_.id == queue.id) {
      return context.get();
    }
  }
  auto found = std::ranges::find_if(contexts_, [](const auto& it) { return it->idle() && it->fence().passed(); });
  if (found == contexts_.end() && contexts_.size() >= limit_) {
    found = std::ranges::find_if(contexts_, &Context::idle);
    if (found == contexts_.end()) {
      return nullptr;
    }
  }
  if (found != contexts_.end()) {
    // To the back, so that streams without a context take turns on all of them.
    std::rotate(found, found + 1, contexts_.end());
    return contexts_.back().get();
  }
  return contexts_.emplace_back(std::make_unique<Context>(environment_, *this, queue)).get();
}

Context& ContextPool::acquire(const device::Queue& queue) {
  std::unique_lock lock(mutex_);
  Context* context = nullptr;
  wait_interruptibly(changed_, lock, [&] {
    context = paused_ || waiting_ != 0 ? nullptr : find(queue);
    return context != nullptr;
  });
  if (limit_ < environment_.options.max_contexts && context->shared() && ++short_calls_ >= kShortCalls) {
    // An arena never shrinks, so this call starts afresh.
    drop(std::ranges::find(contexts_, context, &std::unique_ptr<Context>::get));
    limit_ = environment_.options.max_contexts;
    context = contexts_.emplace_back(std::make_unique<Context>(environment_, *this, queue)).get();
  }
  context->busy_ = true;
  context->queue_ = queue;
  ++busy_;
  return *context;
}

void ContextPool::release(Context& context) noexcept {
  const std::scoped_lock lock(mutex_);
  context.busy_ = false;
  --busy_;
  if (context.given_up_) {
    drop(std::ranges::find(contexts_, &context, &std::unique_ptr<Context>::get));
  }
  changed_.notify_all();
}

void ContextPool::resume() noexcept {
  const std::scoped_lock lock(mutex_);
  paused_ = false;
  changed_.notify_all();
}

void ContextPool::drop(Contexts::iterator position) {
  contexts_.erase(position);
  limit_ = std::max<std::size_t>(contexts_.size(), 1);
  short_calls_ = 0;
  ++drops_;
  changed_.notify_all();
}

bool ContextPool::make_room(Context& context, Progress progress, std::uint64_t seen) {
  std::unique_lock lock(mutex_);
  const auto other = [&](const auto& it) { return it.get() != &context; };
  while (drops_ == seen) {
    if (drop_unused_captures()) {
      ++drops_;
      changed_.notify_all();
    } else if (const auto idle = std::ranges::find_if(contexts_, &Context::idle); idle != contexts_.end()) {
      drop(idle);
    } else if (progress == Progress::fresh && context.shared() && std::ranges::any_of(contexts_, other)) {
      context.given_up_ = true;
      throw Crowded();
    } else if (progress != Progress::blocking &&
               std::ranges::any_of(contexts_, [&](const auto& it) { return other(it) && !it->waiting_; })) {
      // A call that can't start again waits for one that will end. New calls are held back meanwhile.
      context.waiting_ = true;
      ++waiting_;
      changed_.wait(lock);
      context.waiting_ = false;
      if (--waiting_ == 0 && drops_ != seen) {
        changed_.notify_all();
      }
    } else {
      changed_.notify_all();
      return false;
    }
  }
  return true;
}

} // namespace ingot::run

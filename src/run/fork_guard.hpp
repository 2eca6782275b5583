#pragma once

#include <atomic>

#include "base/error.hpp"
#include "base/fork.hpp"

namespace ingot::run {

/// Keeps a forked child out of a model that did not survive the fork: one that another thread was inside, whose locks
/// are held and whose memory is half written, or one that needs a driver or peers, which a child does not inherit.
class ForkGuard {
public:
  /// For as long as a thread may hold any of the model's locks. Throws Fault::device when the model is lost.
  class Use {
  public:
    explicit Use(ForkGuard& guard) : guard_(guard) {
      if (guard.lost()) [[unlikely]] {
        fail(Fault::device, "this process was forked ",
             guard.inheritable_
                 ? "while another thread was using the model: load it again here, or fork when it is idle"
                 : "from the one that loaded the model, and a child can use neither its parent's GPU nor "
                   "its communicators: start processes with 'spawn', or fork before loading");
      }
      ++guard.users_;
    }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { --guard_.users_; }

  private:
    ForkGuard& guard_;
  };

  explicit ForkGuard(bool inheritable) : inheritable_(inheritable) {}

  /// Destroying a lost model could wait for good, so it is left to the end of the process.
  [[nodiscard]] bool lost() {
    // In a child, `users_` stays as the fork left it until some thread has adopted the model here.
    if (depth_ != fork_depth && inheritable_ && users_ == 0) [[unlikely]] {
      depth_ = fork_depth.load();
    }
    return depth_ != fork_depth;
  }

private:
  bool inheritable_;
  std::atomic<unsigned> depth_ = fork_depth.load();
  std::atomic<int> users_ = 0;
};

} // namespace ingot::run

#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "run/bindings.hpp"
#include "run/communicators.hpp"

namespace ingot::run {

/// The collectives of one program in one context, by their index in the schedule.
class Collectives {
public:
  /// Holds the program's communicators for the length of a call. A call that leaves while its peers still expect
  /// something of it fails them for good, or its next collective would be paired with their current one.
  class Turn {
  public:
    Turn(Collectives& collectives, const device::Queue& queue) : collectives_(collectives) {
      if (!collectives.bound_.empty()) {
        collectives.enter(queue);
      }
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      if (!collectives_.bound_.empty()) {
        collectives_.leave();
      }
    }

  private:
    Collectives& collectives_;
  };

  Collectives(const Program& program, const Environment& environment, Bindings& bindings);

  [[nodiscard]] bool empty() const { return bound_.empty(); }

  /// Works out its sizes and addresses, and checks them. The other three need a Turn.
  void bind(std::uint32_t index);
  void start(std::uint32_t index);
  /// Does nothing for one that is not running.
  void finish(std::uint32_t index);
  /// With none running: returns when all so far are known to have succeeded. Comes before the host uses any result.
  void settle() {
    if (unsettled_) {
      settle_all();
    }
  }

private:
  struct Bound {
    comm::Collective collective;
    comm::Communicator* communicator = nullptr;
    std::optional<std::uint64_t> ticket;
  };
  struct Held {
    std::shared_ptr<comm::Communicator> communicator;
    std::uint32_t index = 0; ///< of one of the plan's communicators that it serves
    std::unique_lock<std::mutex> lock;
    std::optional<std::uint64_t> unconfirmed; ///< the latest ticket whose result queued steps may use
  };

  void enter(const device::Queue& queue);
  void leave() noexcept;
  void settle_all();
  void bind_transfers(const Step& step, comm::Collective& collective) const;
  template <class Body> void naming(std::uint32_t communicator, const Step* step, Body body) const;

  const Program& program_;
  const Environment& environment_;
  Bindings& bindings_;
  std::vector<Bound> bound_;
  const Step* last_ = nullptr; ///< the last collective, unless a branch or a loop holds it

  device::Queue queue_;
  std::vector<Held> held_;
  bool unsettled_ = false;
  bool awaited_ = false; ///< it has started some collective, and more may follow
  int exceptions_ = 0;
};

} // namespace ingot::run

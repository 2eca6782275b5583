#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device/device.hpp"

namespace ingot::comm {

/// A collective step with every size and address filled in.
struct Collective {
  struct Transfer {
    DType dtype = DType::float32;
    std::byte* send = nullptr;
    std::byte* receive = nullptr;
    std::int64_t send_count = 0;
    std::int64_t receive_count = 0;
  };
  const CollectiveStep* step = nullptr;
  std::vector<Transfer> transfers;
  std::vector<std::int64_t> send_counts;
  std::vector<std::int64_t> receive_counts;
  std::optional<double> factor;
  std::byte* factor_data = nullptr; ///< on the device
};

struct Membership {
  device::Id device;
  std::uint32_t rank = 0;
  std::uint32_t size = 1;
};

/// One rank's end of a group. Collectives run in the order in which they start. The virtual functions need a Scope,
/// and are for the thread that holds turn(); the rest are thread-safe. Failures throw Fault::device.
class Communicator {
public:
  explicit Communicator(const Membership& membership) : membership_(membership) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  [[nodiscard]] const Membership& membership() const { return membership_; }
  /// Held for the length of a call, so that two calls never interleave their collectives.
  [[nodiscard]] std::mutex& turn() { return turn_; }

  /// Starts it after the work on the queue, and beside later work there. Returns a ticket, good until settle().
  virtual std::uint64_t start(const Collective& collective, const device::Queue& queue) = 0;
  /// Makes later work on the queue wait for it.
  virtual void finish(std::uint64_t ticket, const device::Queue& queue) = 0;
  /// For one that has been finished: returns when it and all before it are known to have succeeded.
  virtual void confirm(std::uint64_t ticket, const device::Queue& queue) = 0;
  /// With all of them finished: returns when they are known to have succeeded.
  virtual void settle(const device::Queue& queue) = 0;
  /// After set_failure(): returns when no collective touches memory any more.
  virtual void abandon(const device::Queue& queue) noexcept = 0;

  /// The first cause stays, for good: the ranks may no longer agree on which collective comes next.
  void set_failure(const std::string& cause);
  [[nodiscard]] bool failed() const { return failed_; }
  /// Throws the failure, if there is one.
  void check() const;

private:
  Membership membership_;
  std::mutex turn_;
  mutable std::mutex failure_mutex_;
  std::string failure_;
  std::atomic<bool> failed_ = false;
};

} // namespace ingot::comm

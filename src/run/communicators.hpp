#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "comm/communicator.hpp"
#include "run/environment.hpp"

namespace ingot::run {

/// What each of a plan's communicators is connected to. Thread-safe.
class Communicators {
public:
  /// Enters itself in the environment.
  Communicators(const World& world, Environment& environment);

  /// Throws Fault::package for another world than the plan's, and Fault::argument for anything else that does not fit.
  void connect(std::string_view name, std::shared_ptr<comm::Communicator> communicator, std::uint64_t world_rank,
               std::uint64_t world_size);
  /// Lets go of all of them. Only while no other thread uses the model.
  void disconnect() noexcept;
  /// Throws Fault::argument while a plan that depends on its place in the world has not been told that place.
  void check_rank() const {
    if (needs_rank_) [[unlikely]] {
      fail_without_rank();
    }
  }
  /// Throws Fault::argument when nothing is connected.
  [[nodiscard]] std::shared_ptr<comm::Communicator> find(std::uint32_t index) const;
  [[nodiscard]] const std::string& name(std::uint32_t index) const { return world_.communicators[index].name; }
  [[nodiscard]] std::uint32_t size(std::uint32_t index) const { return world_.communicators[index].size; }

private:
  [[noreturn]] void fail_without_rank() const;

  const World& world_;
  const device::Info& device_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<comm::Communicator>> connected_;
  std::atomic<bool> needs_rank_;
};

} // namespace ingot::run

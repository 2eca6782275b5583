#pragma once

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
  /// Throws Fault::argument when nothing is connected.
  [[nodiscard]] std::shared_ptr<comm::Communicator> find(std::uint32_t index) const;
  [[nodiscard]] const std::string& name(std::uint32_t index) const { return world_.communicators[index].name; }
  [[nodiscard]] std::uint32_t size(std::uint32_t index) const { return world_.communicators[index].size; }

private:
  const World& world_;
  const device::Info& device_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<comm::Communicator>> connected_;
};

} // namespace ingot::run

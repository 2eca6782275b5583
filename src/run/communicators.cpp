#include "run/communicators.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "device/registry.hpp"

namespace ingot::run {

Communicators::Communicators(const World& world, Environment& environment)
    : world_(world), device_(environment.device.info()), connected_(world.communicators.size()),
      needs_rank_(world.size > 1 && !world.communicators.empty() &&
                  (world.rank || std::ranges::count(world.communicators, "self", &World::Communicator::name) != 0)) {
  environment.communicators = this;
}

void Communicators::connect(std::string_view name, std::shared_ptr<comm::Communicator> communicator,
                            std::uint64_t world_rank, std::uint64_t world_size) {
  const auto declared = std::ranges::find(world_.communicators, name, &World::Communicator::name);
  if (declared == world_.communicators.end()) {
    fail(Fault::argument, "the package has no communicator named '", name, "'");
  }
  if (world_size != world_.size) {
    fail(Fault::package, "the package was made for a world of ", world_.size, " rank(s), but this one has ",
         world_size);
  }
  if (world_.rank && world_rank != *world_.rank) {
    fail(Fault::package, "the package was made for rank ", *world_.rank, " alone, but this is rank ", world_rank);
  }
  const auto place = std::ranges::find(declared->ranks, world_rank);
  if (place == declared->ranks.end()) {
    fail(Fault::package, "rank ", world_rank, " is in no group of the communicator '", name, "'");
  }
  const auto rank = (place - declared->ranks.begin()) % declared->size;
  const comm::Membership& given = communicator->membership();
  if (given.rank != rank || given.size != declared->size || given.device != device_.id) {
    fail(Fault::argument, "'", name, "': expected rank ", rank, " of ", declared->size, " on ", device_.name,
         ", got rank ", given.rank, " of ", given.size, " on ", device::describe(given.device).name);
  }
  // Swapped, so that the one that it replaces is released outside the lock.
  const std::scoped_lock lock(mutex_);
  connected_[static_cast<std::size_t>(declared - world_.communicators.begin())].swap(communicator);
  needs_rank_ = false;
}

void Communicators::disconnect() noexcept { std::ranges::fill(connected_, nullptr); }

void Communicators::fail_without_rank() const {
  fail(Fault::argument, "it depends on its rank in a world of ", world_.size, ", but the communicator '", name(0),
       "' is not connected");
}

std::shared_ptr<comm::Communicator> Communicators::find(std::uint32_t index) const {
  const std::scoped_lock lock(mutex_);
  if (!connected_[index]) {
    fail(Fault::argument, "it runs collectives among ", world_.communicators[index].size, " of ", world_.size,
         " rank(s), but the communicator '", name(index), "' is not connected");
  }
  return connected_[index];
}

} // namespace ingot::run

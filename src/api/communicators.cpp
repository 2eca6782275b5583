#include <ingot/ingot_dist.h>

#include <bit>

#include "api/boundary.hpp"
#include "comm/nccl.hpp"
#include "run/route.hpp"

using namespace ingot;
using namespace ingot::api;

struct ingot_communicator {
  std::shared_ptr<comm::Communicator> communicator;
  unsigned depth = fork_depth; ///< a forked child has neither its threads nor its connections
};

namespace {

constexpr double kDefaultTimeout = 600;
/// Thirty years: a longer time would overflow the clock.
constexpr double kLongestTimeout = 1e9;

std::shared_ptr<comm::Communicator> create(const ingot_communicator_options& options) {
  if (options.rank >= options.size || options.size > INT32_MAX) {
    fail(Fault::argument, "expected a rank below the size, got rank ", options.rank, " of ", options.size);
  }
  if (!(options.timeout >= 0)) {
    fail(Fault::argument, "expected a timeout of 0 seconds or more, got ", options.timeout);
  }
  const std::array ways{options.nccl_id != nullptr, options.nccl_comm != nullptr, options.route != nullptr};
  if (std::ranges::count(ways, true) != 1) {
    fail(Fault::argument, "expected exactly one of `nccl_id`, `nccl_comm` and `route`");
  }
  auto device = ingot_device_info{.struct_size = sizeof(ingot_device_info)};
  if (ingot_device_describe(options.device, &device) != INGOT_OK) {
    fail(Fault::argument, ingot_last_error());
  }
  const comm::Membership membership{{static_cast<device::Kind>(device.device.type), device.device.index},
                                    static_cast<std::uint32_t>(options.rank),
                                    static_cast<std::uint32_t>(options.size)};
  if (options.route != nullptr) {
    const ingot_route route = read_options(options.route);
    if (route.start == nullptr || route.wait == nullptr) {
      fail(Fault::argument, "expected a route with both `start` and `wait`");
    }
    return run::make_routed(membership, route);
  }
  const comm::Seconds timeout(options.timeout == 0 ? kDefaultTimeout : std::min(options.timeout, kLongestTimeout));
  return options.nccl_comm != nullptr
             ? comm::borrow_nccl(membership, timeout, options.nccl_comm)
             : comm::create_nccl(membership, timeout, std::bit_cast<library::nccl::UniqueId>(*options.nccl_id));
}

const std::shared_ptr<comm::Communicator>& communicator_of(const ingot_communicator* handle) {
  if (required(handle, "communicator").depth != fork_depth) {
    fail(Fault::device, "this process was forked from the one that made the communicator, and cannot use it");
  }
  return handle->communicator;
}

} // namespace

size_t ingot_model_communicator_count(const ingot_model* model) {
  return model != nullptr ? model->model->plan().world.communicators.size() : 0;
}

ingot_status ingot_model_communicator(const ingot_model* model, size_t index, ingot_communicator_info* info) {
  return guarded("model_communicator", [&] {
    const World& world = required(model, "model").model->plan().world;
    if (index >= world.communicators.size()) {
      fail(Fault::argument, "expected an index below ", world.communicators.size(), ", got ", index);
    }
    const World::Communicator& found = world.communicators[index];
    write_info(info, {.name = found.name.c_str(),
                      .world_size = world.size,
                      .only_rank = world.rank ? std::int64_t{*world.rank} : -1,
                      .size = found.size,
                      .group_count = found.ranks.size() / found.size,
                      .ranks = found.ranks.data()});
  });
}

ingot_status ingot_nccl_id_create(ingot_nccl_id* id) {
  return guarded("nccl_id_create", [&] {
    ingot_nccl_id& made = required(id, "id");
    made = std::bit_cast<ingot_nccl_id>(comm::new_nccl_id());
  });
}

ingot_status ingot_communicator_create(const ingot_communicator_options* options, ingot_communicator** communicator) {
  return guarded("communicator_create", [&] {
    required(communicator, "communicator") = nullptr;
    auto handle = std::make_unique<ingot_communicator>();
    handle->communicator = create(read_options(&required(options, "options")));
    *communicator = handle.release();
  });
}

void ingot_communicator_destroy(ingot_communicator* communicator) {
  if (communicator != nullptr && communicator->depth == fork_depth) {
    delete communicator;
  }
}

ingot_status ingot_communicator_check(const ingot_communicator* communicator) {
  return guarded(nullptr, [&] { communicator_of(communicator)->check(); });
}

ingot_status ingot_model_connect(ingot_model* model, const char* name, ingot_communicator* communicator,
                                 uint64_t world_rank, uint64_t world_size) {
  return guarded("connect", [&] {
    required(model, "model")
        .model->connect(&required(name, "name"), communicator_of(communicator), world_rank, world_size);
  });
}

#pragma once

#include <chrono>
#include <memory>

#include "comm/communicator.hpp"
#include "library/nccl_api.hpp"

namespace ingot::comm {

using Seconds = std::chrono::duration<double>;

library::nccl::UniqueId new_nccl_id();

/// Returns once every rank has come, or throws when the timeout is up.
std::shared_ptr<Communicator> create_nccl(const Membership& membership, Seconds timeout,
                                          const library::nccl::UniqueId& id);

/// Uses the caller's ncclComm_t, which it aborts after a failure and otherwise leaves to the caller.
std::shared_ptr<Communicator> borrow_nccl(const Membership& membership, Seconds timeout, void* handle);

} // namespace ingot::comm

#pragma once

#include "comm/communicator.hpp"
#include "library/nccl_api.hpp"

namespace ingot::comm {

/// Each returns an ncclResult_t. This one sets `op` to a pre-multiplied sum by the collective's factor.
int create_premul_sum(const library::nccl::Api& api, const Collective& collective, void* handle, int& op);

/// Queues all the transfers as one group. `premul_sum` takes the place of the step's reduction.
int enqueue(const library::nccl::Api& api, const Collective& collective, std::optional<int> premul_sum, void* handle,
            device::Stream stream);

} // namespace ingot::comm

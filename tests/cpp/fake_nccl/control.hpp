#pragma once

#include <atomic>

namespace ingot::fake {

/// What a test can see and steer of the stand-in for NCCL, from its function ingot_fake_nccl().
struct NcclControl {
  std::atomic<int> groups;        ///< that have run
  std::atomic<int> communicators; ///< that are alive
  std::atomic<int> operators;     ///< pre-multiplied sums that are alive
  std::atomic<int> aborts;
  std::atomic<bool> peer_lost; ///< makes a communicator report a remote error while its work runs
};

} // namespace ingot::fake

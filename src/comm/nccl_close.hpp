#pragma once

// How an NCCL communicator ends. Both of NCCL's ways return only when every CUDA graph that holds one of its
// collectives has been destroyed, which the thread that waits may never get to do.

#include <chrono>

#include "device/device.hpp"

namespace ingot::comm {

/// How long an abort waits for a call into NCCL to return by itself.
inline constexpr std::chrono::seconds kAbortGrace{2};

/// Stops the communicator's kernels, and returns within kAbortGrace. NCCL frees it when it can.
void abort_nccl(device::Device& device, void* handle) noexcept;

/// Ends a communicator that works and that no graph holds, and aborts it if the peers take longer than `patience`.
void close_nccl(device::Device& device, void* handle, std::chrono::duration<double> patience) noexcept;

} // namespace ingot::comm

#pragma once

#include <memory>

#include "device/gpu/gpu_device.hpp"

namespace ingot::device {

/// An AMD GPU, for the table that open_hip_driver() gave.
std::unique_ptr<GpuDevice> make_hip_device(const Driver& driver, const Info& info);

} // namespace ingot::device

#pragma once

#include "device/device.hpp"

namespace ingot::device {

/// The host's cores, running tile programs. It lasts until the process ends.
Device& cpu_device();

} // namespace ingot::device

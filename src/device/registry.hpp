#pragma once

// The machine's devices. All of it is thread-safe, and what it returns lasts until the process ends.

#include <span>
#include <string_view>

#include "device/device.hpp"

namespace ingot::device {

/// Empty without a driver. Creates no context.
std::span<const Info> gpus();

/// "cpu", "cuda" or "cuda:N". Throws Fault::argument for anything else.
Id parse_id(std::string_view name);

/// These two throw Fault::device, with the reason, for a device that is not there.
const Info& describe(Id id);
Device& open(Id id);

} // namespace ingot::device

#pragma once

// The machine's devices. All of it is thread-safe, and what it returns lasts until the process ends.

#include <span>
#include <string_view>

#include "device/device.hpp"

namespace ingot::device {

/// One vendor's GPUs: none without its driver, and then absence() says why. Opens no other driver, and creates no
/// context.
std::span<const Info> gpus(Kind kind);
const std::string& absence(Kind kind);
/// NVIDIA's, then AMD's.
std::span<const Info> gpus();

/// "cpu", "cuda", "cuda:N", "hip" or "hip:N". Throws Fault::argument for anything else.
Id parse_id(std::string_view name);

/// These two throw Fault::device, with the reason, for a device that is not there.
const Info& describe(Id id);
Device& open(Id id);

} // namespace ingot::device

#pragma once

#include <shared_mutex>

namespace ingot {

/// A thread of the runtime's own shares this while it calls the driver. Exit takes it for good, before the driver
/// shuts down, so a thread that is ever joined must only try it. Call this before starting the thread.
std::shared_mutex& exit_mutex();

} // namespace ingot

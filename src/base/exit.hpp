#pragma once

#include <shared_mutex>

namespace ingot {

/// A thread of the runtime's own shares this while it calls the driver, and gives up its work if it can't. Exit takes
/// it for good, before the driver shuts down. Call this before starting the thread.
std::shared_mutex& exit_mutex();

} // namespace ingot

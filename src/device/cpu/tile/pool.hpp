#pragma once

#include <functional>

namespace ingot::tile {

/// Calls `work` on this thread and on up to `helpers` idle threads of the process's pool, and returns once every call
/// has. It never waits for a helper to come free, so one call of `work` must be able to do it all. `work` must not
/// throw. While it waits for helpers it calls `meanwhile`, which must not either, once in each kInterruptPeriod.
///
/// Any number of threads may call it at once, and a forked child starts a pool of its own.
void share(int helpers, const std::function<void()>& work, const std::function<void()>& meanwhile);

} // namespace ingot::tile

#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

namespace ingot::fake {

/// What a test can see and steer of the fake driver, from its function ingot_fake_control().
struct Control {
  /// Makes the next call of one function fail.
  void fail(const std::string& function, int result) {
    failing = function;
    failure = result;
  }

  std::vector<std::string> calls; ///< the latest, by symbol
  std::atomic<int> handles = 0;   ///< allocations, modules, graphs and so on that are alive
  std::size_t addresses = 0;      ///< bytes that are reserved
  int queued = 0;                 ///< work that has not run yet
  /// Runs at the start of each call, on its thread and with no lock held. Set it while no other thread makes any.
  std::function<void(const std::string& function)> before;
  std::string failing;
  int failure = 0;
};

} // namespace ingot::fake

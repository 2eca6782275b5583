#pragma once

#include <ingot/ingot.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "run/bindings.hpp"

namespace ingot::run {

/// The functions that a plan's host steps call. Thread-safe.
class HostFunctions {
public:
  explicit HostFunctions(const Plan& plan);

  [[nodiscard]] const std::vector<const char*>& names() const { return names_; }
  [[nodiscard]] const std::vector<const char*>& schemas() const { return schemas_; }

  /// A null function unregisters. Throws Fault::argument for a name that the plan does not call.
  void set(const std::string& name, ingot_host_function function, void* user);

  /// Throws Fault::argument when the step's function is not registered.
  void check(const Step& step) const { (void)find(step); }
  void call(const Step& step, Bindings& bindings, device::Id device, device::Stream stream) const;

private:
  struct Registered {
    ingot_host_function function = nullptr;
    void* user = nullptr;
  };

  [[nodiscard]] Registered find(const Step& step) const;

  mutable std::mutex mutex_;
  std::map<std::string, Registered> functions_;
  std::vector<const char*> names_;
  std::vector<const char*> schemas_; ///< into the plan
};

} // namespace ingot::run

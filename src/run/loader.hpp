#pragma once

// The choices and the slow parts of loading a package.

#include <optional>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "package/package.hpp"
#include "run/program.hpp"

namespace ingot::run {

/// A package, its plan for one device, and that device.
struct Loaded {
  std::optional<Package> package; ///< closed once the model is on its device
  Manifest manifest;
  device::Device* device = nullptr;
  Plan plan;
  bool from_ptx = false;
};

/// The one of `targets` that runs best on the device: its own, or else the latest whose kernels it can run.
std::optional<std::string> best_target(std::span<const std::string> targets, const device::Info& info);

/// Without a device, takes the first GPU that the package has a plan for, and else the CPU. Throws Fault::package,
/// listing the package's targets, when it has none for the device.
Loaded open_package(const std::string& path, const std::vector<std::string>& weights, std::optional<device::Id> device);

/// Loads all the plan's kernels, so that no call waits for one. It makes its own Scope.
Functions load_kernels(const Loaded& loaded);

} // namespace ingot::run

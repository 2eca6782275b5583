#include "run/loader.hpp"

#include <algorithm>
#include <charconv>
#include <future>

#include "base/error.hpp"
#include "device/registry.hpp"

namespace ingot::run {
namespace {

/// From this architecture on, kernels use instructions that later ones lack.
constexpr int kFirstExactArchitecture = 90;

/// 80 for "sm_80", and 0 for a target of another kind.
int architecture_of(std::string_view target) {
  int number = 0;
  if (target.starts_with("sm_")) {
    std::from_chars(target.data() + 3, target.data() + target.size(), number);
  }
  return number;
}

/// The vendors that the package has plans for. No other's driver needs opening.
std::vector<device::Kind> vendors_of(const Manifest& manifest) {
  std::vector<device::Kind> kinds;
  for (const auto& [prefix, kind] : {std::pair{"sm_", device::Kind::cuda}, {"gfx", device::Kind::hip}}) {
    if (std::ranges::any_of(manifest.targets, [start = prefix](const auto& it) { return it.starts_with(start); })) {
      kinds.push_back(kind);
    }
  }
  return kinds;
}

const device::Info& choose_device(const Manifest& manifest) {
  for (const device::Kind kind : vendors_of(manifest)) {
    for (const device::Info& info : device::gpus(kind)) {
      if (best_target(manifest.targets, info)) {
        return info;
      }
    }
  }
  // The error then names the GPU that is there.
  const bool fails = std::ranges::count(manifest.targets, "cpu") == 0;
  return fails && !device::gpus().empty() ? device::gpus().front() : device::describe({});
}

std::string why_no_gpu(const Manifest& manifest) {
  std::string reasons;
  for (const device::Kind kind : vendors_of(manifest)) {
    reasons += concat(reasons.empty() ? ": " : "; ", device::absence(kind));
  }
  return ", and no GPU was found" + reasons;
}

void open_device_and_plan(Loaded& loaded, std::optional<device::Id> wanted) {
  const Manifest& manifest = loaded.manifest;
  const device::Info& info = wanted ? device::describe(*wanted) : choose_device(manifest);
  const std::optional<std::string> target = best_target(manifest.targets, info);
  if (!target) {
    std::string held;
    for (const std::string& name : manifest.targets) {
      held += concat(held.empty() ? "" : ", ", name);
    }
    fail(Fault::package, loaded.package->path(), ": expected a plan for ", info.target, " (", info.name, ", ",
         info.product, "), but the package holds only ", held,
         !wanted && info.id.kind == device::Kind::cpu ? why_no_gpu(manifest) : "");
  }
  auto plan = std::async(std::launch::async, [&] { return loaded.package->read_plan(*target); });
  loaded.device = &device::open(info.id);
  loaded.plan = plan.get();
  loaded.from_ptx = architecture_of(*target) / 10 != info.architecture / 10;
}

} // namespace

std::optional<std::string> best_target(std::span<const std::string> targets, const device::Info& info) {
  std::optional<std::string> best;
  for (const std::string& target : targets) {
    if (target == info.target) {
      return target;
    }
    const int architecture = architecture_of(target);
    if (architecture < std::min(kFirstExactArchitecture, info.architecture) &&
        architecture > architecture_of(best.value_or(""))) {
      best = target;
    }
  }
  return best;
}

Loaded open_package(const std::string& path, const std::vector<std::string>& weights,
                    std::optional<device::Id> device) {
  Loaded loaded{Package(path)};
  loaded.manifest = loaded.package->manifest();
  loaded.package->open_weights(weights);
  open_device_and_plan(loaded, device);
  return loaded;
}

Functions load_kernels(const Loaded& loaded) {
  const device::Scope scope(*loaded.device);
  Functions functions;
  for (const Kernel& kernel : loaded.plan.kernels) {
    if (loaded.from_ptx && kernel.ptx.empty()) {
      fail(Fault::package, loaded.package->path(), ": kernel '", kernel.name, "' is built for ", loaded.plan.target,
           " and has no PTX, so it can't run on ", loaded.device->info().target);
    }
    functions.push_back(
        loaded.device->load(kernel, loaded.package->kernel(loaded.from_ptx ? kernel.ptx : kernel.binary)));
  }
  loaded.device->warm_up();
  return functions;
}

} // namespace ingot::run

#include "run/loader.hpp"

#include <algorithm>
#include <atomic>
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

std::optional<std::string> best_target(const Manifest& manifest, const device::Info& info) {
  std::optional<std::string> best;
  for (const std::string& target : manifest.targets) {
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

const device::Info& choose_device(const Manifest& manifest) {
  if (std::ranges::any_of(manifest.targets, [](const std::string& target) { return target != "cpu"; })) {
    for (const device::Info& info : device::gpus()) {
      if (best_target(manifest, info)) {
        return info;
      }
    }
    if (!device::gpus().empty() && std::ranges::count(manifest.targets, "cpu") == 0) {
      return device::gpus().front();
    }
  }
  return device::describe({});
}

void open_device_and_plan(Loaded& loaded, std::optional<device::Id> wanted) {
  const Manifest& manifest = loaded.package.manifest();
  const device::Info& info = wanted ? device::describe(*wanted) : choose_device(manifest);
  const std::optional<std::string> target = best_target(manifest, info);
  if (!target) {
    std::string held;
    for (const std::string& name : manifest.targets) {
      held += concat(held.empty() ? "" : ", ", name);
    }
    fail(Fault::package, loaded.package.path(), ": expected a plan for ", info.target, " (", info.name, ", ",
         info.product, "), but the package holds only ", held,
         !wanted && info.id.kind == device::Kind::cpu ? ", and no GPU was found" : "");
  }
  auto plan = std::async(std::launch::async, [&] { return loaded.package.read_plan(*target); });
  loaded.device = &device::open(info.id);
  loaded.plan = plan.get();
  loaded.from_ptx = architecture_of(*target) / 10 != info.architecture / 10;
}

} // namespace

Loaded open_package(const std::string& path, const std::string& weights, std::optional<device::Id> device) {
  Loaded loaded{Package(path)};
  loaded.package.open_weights(weights);
  // Starting a GPU takes a few tenths of a second, in which the file can be read and checked.
  std::atomic<bool> started = false;
  auto checker = std::async(std::launch::async, [&] {
    const std::vector<Weight>& all = loaded.package.manifest().weights;
    for (std::size_t i = 0; i < all.size() && !started; ++i) {
      loaded.checked.push_back(all[i].derived ? std::span<const std::byte>() : loaded.package.weight(i));
    }
  });
  try {
    open_device_and_plan(loaded, device);
  } catch (...) {
    started = true;
    throw;
  }
  started = true;
  checker.get();
  return loaded;
}

Functions load_kernels(const Loaded& loaded) {
  const device::Scope scope(*loaded.device);
  Functions functions;
  for (const Kernel& kernel : loaded.plan.kernels) {
    if (loaded.from_ptx && kernel.ptx.empty()) {
      fail(Fault::package, loaded.package.path(), ": kernel '", kernel.name, "' is built for ", loaded.plan.target,
           " and has no PTX, so it can't run on ", loaded.device->info().target);
    }
    functions.push_back(
        loaded.device->load(kernel, loaded.package.kernel(loaded.from_ptx ? kernel.ptx : kernel.binary)));
  }
  loaded.device->warm_up();
  return functions;
}

} // namespace ingot::run

#include <algorithm>
#include <iostream>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/options.hpp"
#include "device/cpu/cpu_device.hpp"
#include "package/package.hpp"

namespace ingot::cli {
namespace {

/// Unlike a GPU's code, tile programs can be checked on any machine.
void verify_tile_programs(const Package& package) {
  if (std::ranges::count(package.manifest().targets, "cpu") == 0) {
    return;
  }
  const Plan plan = package.read_plan("cpu");
  for (const Kernel& kernel : plan.kernels) {
    try {
      device::cpu_device().load(kernel, package.kernel(kernel.binary));
    } catch (const Error& error) {
      fail(error.fault(), package.path(), " (cpu), kernel '", kernel.name, "': ", error.what());
    }
  }
}

} // namespace

void verify(const Options& options) {
  Package package(options.package);
  package.open_weights(options.weights.empty() ? std::vector<std::string>() : std::vector{options.weights});
  package.verify();
  verify_tile_programs(package);
  const Manifest& manifest = package.manifest();
  std::cout << plain_text(options.package) << ": OK (" << package.file().tensors().size() << " checksums, "
            << manifest.targets.size() << (manifest.targets.size() == 1 ? " plan)\n" : " plans)\n");
  std::size_t checked = 0;
  std::size_t unchecked = 0;
  for (std::size_t i = 0; i < manifest.weights.size(); ++i) {
    if (!manifest.weights[i].derived && package.weight(i).file != &package.file().file()) {
      ++(package.weight(i).checksum ? checked : unchecked);
    }
  }
  if (checked != 0) {
    std::cout << checked << " separate weight(s) match their checksums.\n";
  }
  if (unchecked != 0) {
    std::cout << unchecked << " separate weight(s) have the right names, dtypes and sizes. Export did not write them, "
              << "so their values have no checksums.\n";
  }
}

} // namespace ingot::cli

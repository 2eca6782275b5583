#include <algorithm>
#include <iostream>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/options.hpp"
#include "package/package.hpp"

namespace ingot::cli {

void verify(const Options& options) {
  Package package(options.package);
  package.verify();
  package.open_weights(options.weights);
  const Manifest& manifest = package.manifest();
  std::cout << plain_text(options.package) << ": OK (" << package.file().tensors().size() << " checksums, "
            << manifest.targets.size() << (manifest.targets.size() == 1 ? " plan)\n" : " plans)\n");
  if (!options.weights.empty() || std::ranges::any_of(manifest.weights, &Weight::external)) {
    std::cout << "The separate weights have the right names, dtypes and sizes. Their values have no checksums.\n";
  }
}

} // namespace ingot::cli

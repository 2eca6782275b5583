#include "package/waiting.hpp"

#include <filesystem>

#include "base/error.hpp"
#include "package/crc32c.hpp"

namespace ingot {
namespace {

/// The checksums stand for the whole package.
std::uint32_t identity_of(const SafetensorsFile& package) {
  if (!package.is_package()) {
    fail(Fault::package, package.path(), ": this is a safetensors file, but not an Ingot package");
  }
  std::vector<std::uint32_t> checksums{crc32c(package.header())};
  for (const FileTensor& tensor : package.tensors()) {
    if (tensor.checksum) {
      checksums.push_back(*tensor.checksum);
    }
  }
  return crc32c(std::as_bytes(std::span(checksums)));
}

bool is_present(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

} // namespace

std::string waiting_weights(const SafetensorsFile& package, const std::string& weights) {
  return concat(weights, '.', mark_of(identity_of(package)), ".waiting");
}

std::string locate_weights(const SafetensorsFile& package, const std::string& weights) {
  const std::string waiting = waiting_weights(package, weights);
  return !is_present(weights) && is_present(waiting) ? waiting : weights;
}

void check_not_replaced(const SafetensorsFile& package) {
  if (!is_present(package.path())) {
    return;
  }
  SafetensorsFile now(package.path());
  now.read_checksums();
  if (identity_of(now) != identity_of(package)) {
    fail(Fault::package, package.path(), ": the package was replaced while it was being loaded; load it again");
  }
}

} // namespace ingot

#include "package/waiting.hpp"

#include <algorithm>
#include <filesystem>
#include <iomanip>

#include "base/error.hpp"
#include "package/crc32c.hpp"
#include "package/package.hpp"

namespace ingot {
namespace {

/// They stand for the whole package.
std::span<const std::byte> checksums_of(const SafetensorsFile& package) {
  const StoredTensor* checksums = package.find(kChecksumsName);
  if (checksums == nullptr) {
    fail(Fault::package, package.path(), ": this is a safetensors file, but not an Ingot package");
  }
  return checksums->bytes;
}

bool is_present(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

} // namespace

std::string waiting_weights(const SafetensorsFile& package, const std::string& weights) {
  return concat(weights, '.', std::hex, std::setfill('0'), std::setw(8), crc32c(checksums_of(package)), ".waiting");
}

std::string locate_weights(const SafetensorsFile& package, const std::string& weights) {
  const std::string waiting = waiting_weights(package, weights);
  return !is_present(weights) && is_present(waiting) ? waiting : weights;
}

void check_not_replaced(const SafetensorsFile& package) {
  if (!is_present(package.path())) {
    return;
  }
  const MappedFile now(package.path());
  const std::span<const std::byte> mine = checksums_of(package);
  const auto offset = static_cast<std::size_t>(mine.data() - package.file().bytes().data());
  if (now.bytes().size() != package.file().bytes().size() ||
      !std::ranges::equal(mine, now.bytes().subspan(offset, mine.size()))) {
    fail(Fault::package, package.path(), ": the package was replaced while it was being loaded; load it again");
  }
}

} // namespace ingot

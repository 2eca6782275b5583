#include "package/package.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <unordered_set>

#include "base/error.hpp"
#include "base/shape.hpp"
#include "package/crc32c.hpp"
#include "package/waiting.hpp"
#include "plan/read.hpp"
#include "plan/verify_ranges.hpp"

namespace ingot {
namespace {

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Runs `read`, and puts `place` before the message of an error from it.
template <class Read> auto within(const std::string& place, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    fail(error.fault(), place, ": ", error.what());
  }
}

template <class File> const StoredTensor* find_weight(const File& file, const Weight& weight) {
  const StoredTensor* stored = file.find(weight.name);
  for (auto alias = weight.aliases.begin(); stored == nullptr && alias != weight.aliases.end(); ++alias) {
    stored = file.find(*alias);
  }
  return stored;
}

/// A file that no export has marked is one that somebody put there on purpose.
void check_mark(const Shards& file, const Weight& weight, const std::string& package) {
  const std::string_view mark = file.mark(*find_weight(file, weight));
  if (!weight.mark.empty() && !mark.empty() && mark != weight.mark) {
    fail(Fault::package, file.path(), ": another export has written this file, and its '", weight.name,
         "' is not the one that ", package,
         " was exported with. Export each package with a weights file of its own, or, to use these weights, name the "
         "file when loading");
  }
}

template <class File> void check_weight(const File& file, const Weight& weight) {
  const StoredTensor* stored = find_weight(file, weight);
  if (stored == nullptr) {
    fail(Fault::package, file.path(), ": the weight '", weight.name, "' is missing");
  }
  if (stored->dtype != weight.dtype || stored->sizes != weight.sizes) {
    fail(Fault::package, file.path(), ": expected the weight '", weight.name, "' to be ", weight.dtype,
         print_shape(weight.sizes), ", got ", stored->dtype, print_shape(stored->sizes));
  }
}

} // namespace

Package::Package(const std::string& path) : file_(path) {
  check_version();
  check_header();
  const std::string_view text = as_text(checked(tensor("__ingot__/manifest")));
  manifest_ = within(path, [&] { return read_manifest(text); });
  for (const Weight& weight : manifest_.weights) {
    if (!weight.external && !weight.derived) {
      check_weight(file_, weight);
    }
  }
}

void Package::check_version() const {
  const Metadata& metadata = file_.metadata();
  if (const auto format = metadata.find("format"); format == metadata.end() || format->second != "ingot") {
    fail(Fault::package, path(), ": this is a safetensors file, but not an Ingot package");
  }
  const std::string text = metadata.contains("version") ? metadata.at("version") : "";
  std::int64_t version = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), version).ptr != text.data() + text.size() ||
      version < 1) {
    fail(Fault::package, path(), ": the package is damaged: its format version is '", text, "'");
  }
  if (version > kFormatVersion) {
    fail(Fault::package, path(), ": the package has format version ", version,
         ", but this runtime reads up to version ", kFormatVersion, "; it needs a newer Ingot");
  }
}

void Package::check_header() {
  checksums_ = &tensor(kChecksumsName);
  if (checksums_->bytes.size() != file_.tensors().size() * sizeof(std::uint32_t)) {
    fail(Fault::package, path(), ": the package is damaged: expected ", file_.tensors().size(), " checksums, got ",
         checksums_->bytes.size(), " bytes of them");
  }
  if (crc32c(file_.header()) != stored_checksum(0)) {
    fail(Fault::package, path(), ": the package is damaged: the checksum of its header does not match");
  }
}

std::uint32_t Package::stored_checksum(std::size_t position) const {
  std::uint32_t checksum = 0;
  std::memcpy(&checksum, &checksums_->bytes[position * sizeof(checksum)], sizeof(checksum));
  return checksum;
}

const StoredTensor& Package::tensor(std::string_view name) const {
  const StoredTensor* found = file_.find(name);
  if (found == nullptr) {
    fail(Fault::package, path(), ": the package is damaged: '", name, "' is missing");
  }
  return *found;
}

std::span<const std::byte> Package::checked(const StoredTensor& tensor, bool resident) const {
  // The header's checksum comes first, and the checksums have none of their own.
  const auto position = static_cast<std::size_t>(&tensor - file_.tensors().data()) + (&tensor < checksums_ ? 1 : 0);
  constexpr std::size_t kPiece = std::size_t{16} << 20U;
  std::uint32_t checksum = 0;
  for (std::size_t done = 0; done < tensor.bytes.size(); done += kPiece) {
    const auto piece = tensor.bytes.subspan(done, std::min(kPiece, tensor.bytes.size() - done));
    checksum = crc32c(piece, checksum);
    if (!resident) {
      evict(piece);
    }
  }
  if (checksum != stored_checksum(position)) {
    fail(Fault::package, path(), ": the package is damaged: the checksum of '", tensor.name, "' does not match");
  }
  return tensor.bytes;
}

Plan Package::read_plan(std::string_view target) const {
  if (std::ranges::find(manifest_.targets, target) == manifest_.targets.end()) {
    std::string list;
    for (const std::string& name : manifest_.targets) {
      list += (list.empty() ? "" : ", ") + name;
    }
    fail(Fault::package, path(), ": there is no plan for ", target, ", only for ", list);
  }
  const std::string_view text = as_text(checked(tensor(concat(kReservedPrefix, "plan/", target))));
  Plan plan = within(concat(path(), " (", target, ")"), [&] {
    Plan read = ingot::read_plan(text, manifest_);
    verify_ranges(read, manifest_);
    return read;
  });
  if (plan.target != target) {
    fail(Fault::package, path(), ": the plan for ", target, " says that it is for ", plan.target);
  }
  std::unordered_set<std::string_view> ids;
  for (const Kernel& kernel : plan.kernels) {
    ids.insert(kernel.binary);
    ids.insert(kernel.ptx.empty() ? kernel.binary : kernel.ptx);
  }
  for (const std::string_view id : ids) {
    if (checked(tensor(concat(kReservedPrefix, "kernel/", id))).empty()) {
      fail(Fault::package, path(), ": the kernel '", id, "' is empty");
    }
  }
  return plan;
}

std::span<const std::byte> Package::kernel(std::string_view id) const {
  return tensor(concat(kReservedPrefix, "kernel/", id)).bytes;
}

void Package::open_weights(const std::string& path) {
  open_weights(path.empty() ? std::vector<std::string>() : std::vector{path});
}

void Package::open_weights(std::vector<std::string> paths) {
  const std::vector<Weight>& weights = manifest_.weights;
  if (paths.empty() && std::ranges::none_of(weights, &Weight::external)) {
    return;
  }
  if (paths.empty() && manifest_.weights_file.empty()) {
    fail(Fault::package, this->path(), ": the weights are in a separate file; name it when loading");
  }
  const bool named = !paths.empty();
  if (!named) {
    paths.push_back(std::filesystem::path(this->path()).replace_filename(manifest_.weights_file));
  }
  paths.front() = locate_weights(file_, paths.front());
  Shards file = within(concat("the weights of ", this->path()), [&] { return Shards(paths); });
  check_not_replaced(file_);
  // A file that the caller names is meant as the model's weights. Were it to match in part, a misspelt name would
  // silently keep its old value.
  std::unordered_set<std::string_view> known(manifest_.unused_weights.begin(), manifest_.unused_weights.end());
  for (const Weight& weight : weights) {
    if (weight.external || (!weight.derived && find_weight(file, weight) != nullptr)) {
      check_weight(file, weight);
    }
    if (weight.external && !named) {
      check_mark(file, weight, this->path());
    }
    known.insert(weight.name);
    known.insert(weight.aliases.begin(), weight.aliases.end());
  }
  for (const StoredTensor* stored : file.tensors()) {
    if (!known.contains(stored->name)) {
      fail(Fault::package, file.path(), ": the model has no weight named '", stored->name, "'");
    }
  }
  weights_file_ = std::move(file);
}

std::span<const std::byte> Package::weight(std::size_t index, bool resident) const {
  const Weight& weight = manifest_.weights.at(index);
  if (const StoredTensor* stored = weights_file_ && !weight.derived ? find_weight(*weights_file_, weight) : nullptr) {
    return stored->bytes;
  }
  if (weight.external || weight.derived) {
    fail(Fault::internal, "the weight '", weight.name, "' is not stored in an open file");
  }
  return checked(*find_weight(file_, weight), resident);
}

void Package::evict(std::span<const std::byte> bytes) const {
  file_.file().evict(bytes);
  if (weights_file_) {
    weights_file_->evict(bytes);
  }
}

void Package::verify() const {
  for (const StoredTensor& stored : file_.tensors()) {
    if (&stored != checksums_) {
      evict(checked(stored));
    }
  }
  for (const std::string& target : manifest_.targets) {
    static_cast<void>(read_plan(target));
  }
}

} // namespace ingot

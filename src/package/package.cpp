#include "package/package.hpp"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <unordered_set>

#include "base/error.hpp"
#include "package/waiting.hpp"
#include "plan/read.hpp"
#include "plan/verify_ranges.hpp"

namespace ingot {
namespace {

/// Runs `read`, and puts `place` before the message of an error from it.
template <class Read> auto within(const std::string& place, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    fail(error.fault(), place, ": ", error.what());
  }
}

/// The name and the aliases of the weight that has this one among them; for an unused weight, only this one.
std::vector<std::string_view> names_of(const Manifest& manifest, std::string_view name) {
  for (const Weight& weight : manifest.weights) {
    if (weight.name == name || std::ranges::count(weight.aliases, name) != 0) {
      std::vector<std::string_view> names(weight.aliases.begin(), weight.aliases.end());
      names.push_back(weight.name);
      return names;
    }
  }
  return {name};
}

/// Such as "'a', 'b', 'c' and 5 more".
std::string first_few(const std::vector<std::string_view>& names) {
  constexpr std::size_t kShown = 3;
  std::string list;
  for (std::size_t i = 0; i < std::min(kShown, names.size()); ++i) {
    list += concat(i == 0 ? "'" : ", '", names[i], "'");
  }
  return names.size() > kShown ? concat(list, " and ", names.size() - kShown, " more") : list;
}

} // namespace

void check_copies(const Manifest& manifest, const std::function<bool(std::string_view)>& given,
                  const std::function<bool(std::string_view)>& changed) {
  for (const auto& [weight, copy] : manifest.copies) {
    if (std::ranges::none_of(names_of(manifest, copy), given) &&
        std::ranges::any_of(names_of(manifest, weight), changed)) {
      fail(Fault::input, "'", copy, "' was computed from '", weight,
           "' before export and would go stale; give it in the same update, or export again");
    }
  }
}

Package::Package(const std::string& path) : file_(path) {
  check_version();
  file_.read_checksums();
  const std::vector<std::byte> text = tensor("__ingot__/manifest").read();
  manifest_ = within(path, [&] { return read_manifest(as_text(text)); });
  for (const Weight& weight : manifest_.weights) {
    embedded_.push_back(weight.external || weight.derived ? nullptr : &tensor(weight.name));
    if (embedded_.back() != nullptr) {
      check_fits(*embedded_.back(), weight, Fault::package);
    }
  }
  separate_.resize(embedded_.size());
}

void Package::check_version() const {
  const Metadata& metadata = file_.metadata();
  if (!file_.is_package()) {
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

const FileTensor& Package::tensor(std::string_view name) const {
  const FileTensor* found = file_.find(name);
  if (found == nullptr) {
    fail(Fault::package, path(), ": the package is damaged: '", name, "' is missing");
  }
  return *found;
}

Plan Package::read_plan(std::string_view target) const {
  if (std::ranges::find(manifest_.targets, target) == manifest_.targets.end()) {
    std::string list;
    for (const std::string& name : manifest_.targets) {
      list += (list.empty() ? "" : ", ") + name;
    }
    fail(Fault::package, path(), ": there is no plan for ", target, ", only for ", list);
  }
  const std::vector<std::byte> text = tensor(concat(kReservedPrefix, "plan/", target)).read();
  Plan plan = within(concat(path(), " (", target, ")"), [&] {
    Plan read = ingot::read_plan(as_text(text), manifest_);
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
    if (kernel(id).empty()) {
      fail(Fault::package, path(), ": the kernel '", id, "' is empty");
    }
  }
  return plan;
}

std::vector<std::byte> Package::kernel(std::string_view id) const {
  return tensor(concat(kReservedPrefix, "kernel/", id)).read();
}

void Package::open_weights(std::vector<std::string> paths) {
  const std::vector<Weight>& weights = manifest_.weights;
  const bool any_external = std::ranges::any_of(weights, &Weight::external);
  if (paths.empty() && !any_external) {
    return;
  }
  if (paths.empty() && manifest_.weights_file.empty()) {
    fail(Fault::package, this->path(), ": the weights are in a separate file; name it when loading");
  }
  const bool named = !paths.empty();
  if (!named) {
    paths.push_back(std::filesystem::path(this->path()).replace_filename(manifest_.weights_file));
  }
  const std::string first = paths.front();
  paths.front() = locate_weights(file_, first);
  std::ranges::fill(separate_, nullptr);
  const Shards& files = weights_file_.emplace(within(concat("the weights of ", path()), [&] { return Shards(paths); }));
  check_not_replaced(file_);
  if (!named) {
    check_marks(first);
  }
  // The files are meant as all of the model's weights. A misspelt or absent name would silently keep its old value.
  std::unordered_set<std::string_view> known(manifest_.unused_weights.begin(), manifest_.unused_weights.end());
  std::vector<std::string_view> missing;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Weight& weight = weights[i];
    separate_[i] = weight.derived ? nullptr : files.value_of(weight, Fault::package);
    if (separate_[i] == nullptr && (any_external ? weight.external : weight.named && !weight.derived)) {
      missing.push_back(weight.name);
    }
    known.insert(weight.name);
    known.insert(weight.aliases.begin(), weight.aliases.end());
  }
  if (!missing.empty()) {
    fail(Fault::package, files.path(), ": expected all the weights of ", path(), ", but ", first_few(missing),
         missing.size() == 1 ? " is" : " are", " missing",
         any_external ? "" : ". To replace only some, load the package and then update its weights");
  }
  for (const FileTensor* stored : files.tensors()) {
    if (!known.contains(stored->name) && !files.is_shared(*stored)) {
      fail(Fault::package, files.path(), ": the model has no weight named '", stored->name, "'");
    }
  }
  check_new_values();
}

// A file that no export has marked is one that somebody put there on purpose.
void Package::check_marks(const std::string& weights) const {
  for (const Weight& weight : manifest_.weights) {
    const FileTensor* stored = weight.external ? weights_file_->find(weight.name) : nullptr;
    if (stored != nullptr && stored->checksum && !weight.mark.empty() && mark_of(*stored->checksum) != weight.mark) {
      const std::string kept = waiting_weights(file_, weights);
      std::error_code ignored;
      fail(Fault::package, weights, ": another export has written this file, and its '", weight.name,
           "' is not the one that ", path(), " was exported with. Export this package again, or name a file when ",
           "loading: this one for the new weights",
           std::filesystem::exists(kept, ignored) ? concat(", or ", kept, " for its own") : "");
    }
  }
}

void Package::check_new_values() const {
  if (manifest_.copies.empty()) {
    return;
  }
  const auto changed = [&](std::string_view name) {
    const FileTensor* stored = weights_file_->find(name);
    if (stored == nullptr) {
      return false;
    }
    const auto place = std::ranges::find(manifest_.weights, names_of(manifest_, name).back(), &Weight::name);
    if (place == manifest_.weights.end()) {
      // No checksum of an unused weight is kept. A shared file has it for another package.
      return !weights_file_->is_shared(*stored);
    }
    const FileTensor* embedded = embedded_[static_cast<std::size_t>(place - manifest_.weights.begin())];
    return mark_of(stored->checksum ? *stored->checksum : stored->check()) !=
           (embedded != nullptr ? mark_of(*embedded->checksum) : place->mark);
  };
  check_copies(manifest_, [&](std::string_view name) { return weights_file_->find(name) != nullptr; }, changed);
}

const FileTensor& Package::weight(std::size_t index) const {
  const FileTensor* stored = separate_.at(index) != nullptr ? separate_[index] : embedded_[index];
  if (stored == nullptr) {
    fail(Fault::internal, "the weight '", manifest_.weights[index].name, "' is not stored in an open file");
  }
  return *stored;
}

void Package::verify() const {
  for (const FileTensor& stored : file_.tensors()) {
    stored.check();
  }
  if (weights_file_) {
    std::ranges::for_each(weights_file_->tensors(), &FileTensor::check);
  }
  for (const std::string& target : manifest_.targets) {
    static_cast<void>(read_plan(target));
  }
}

} // namespace ingot

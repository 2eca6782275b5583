#include "serve/repository.hpp"

#include <algorithm>
#include <filesystem>

#include "api/boundary.hpp"
#include "serve/log.hpp"

namespace ingot::serve {

Endpoint* Version::find(std::string_view name) {
  const auto found = std::ranges::find(endpoints, name, &Endpoint::name);
  return found != endpoints.end() ? &*found : nullptr;
}

Repository::Repository(std::vector<std::string> paths, Loader loader, const batch::Policy& policy, bool sequences)
    : paths_(std::move(paths)), loader_(std::move(loader)), policy_(policy), sequences_(sequences) {
  for (std::size_t package = 0; package < paths_.size(); ++package) {
    versions_.push_back(load(package));
  }
}

std::shared_ptr<Version> Repository::load(std::size_t package) const {
  const std::string& path = paths_[package];
  auto version = std::make_shared<Version>(package, loader_(path).get()->model);
  run::Model& model = *version->model;
  const std::vector<Entry>& entries = model.plan().entries;
  const std::string stem = std::filesystem::path(path).stem();
  const Entry* main = std::ranges::count(entries, "forward", &Entry::name) != 0 ? nullptr : entries.data();
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const bool is_main = &entries[index] == main || entries[index].name == "forward";
    const std::string name = is_main ? stem : concat(stem, '.', entries[index].name);
    if (const auto other = find(name); other && other->package != package) {
      fail(Fault::argument, path, " and ", paths_[other->package], " would both be served as '", name, "'");
    }
    version->stateful |= version->endpoints.emplace_back(name, model, index, policy_).stateful;
  }
  if (version->stateful && !sequences_) {
    fail(Fault::argument, path, " has state, which all clients would share. Give each its own with --max-sequences");
  }
  return version;
}

std::size_t Repository::reload() {
  std::size_t failed = 0;
  for (std::size_t package = 0; package < paths_.size(); ++package) {
    try {
      std::shared_ptr<Version> version = load(package);
      {
        const std::scoped_lock lock(mutex_);
        versions_[package].swap(version);
      }
      log(concat("reloaded ", paths_[package]));
    } catch (const std::exception& error) {
      ++failed;
      log(concat("kept the old version of ", paths_[package], ": ", error.what()));
    }
  }
  return failed;
}

std::shared_ptr<Version> Repository::find(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(versions_, [&](const auto& it) { return it->find(name) != nullptr; });
  return found != versions_.end() ? *found : nullptr;
}

std::vector<std::shared_ptr<Version>> Repository::versions() const {
  const std::scoped_lock lock(mutex_);
  return versions_;
}

} // namespace ingot::serve

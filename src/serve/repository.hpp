#pragma once

#include <ingot/ingot.hpp>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "batch/batcher.hpp"
#include "serve/interface.hpp"

namespace ingot::serve {

/// An entry, under the name that clients call a model.
struct Endpoint {
  Endpoint(std::string given, run::Model& model, std::size_t entry, const batch::Policy& policy)
      : name(std::move(given)), interface(model.plan().entries[entry]), batcher(model, entry, policy),
        stateful(model.stateful(entry)) {}

  std::string name;
  Interface interface;
  batch::Batcher batcher;
  bool stateful;
};

/// One loading of a package. Each request holds it, so it lasts until the last one that began on it is answered.
struct Version {
  std::size_t package; ///< which of the repository's
  std::shared_ptr<run::Model> model;
  std::deque<Endpoint> endpoints;
  bool stateful = false;

  /// Null if it has none of that name.
  Endpoint* find(std::string_view name);
};

/// The packages that were named at the start, and no others: a request chooses among their names. Thread-safe, but for
/// one reload at a time.
class Repository {
public:
  using Loader = std::function<Model(const std::string& path)>;

  /// Throws for a package that can't be served. One with state needs `sequences`.
  Repository(std::vector<std::string> paths, Loader loader, const batch::Policy& policy, bool sequences);

  /// Loads each package beside its old version, which stays if that fails. Returns how many failed.
  std::size_t reload();

  /// The version that has an endpoint of that name, or null.
  [[nodiscard]] std::shared_ptr<Version> find(std::string_view name) const;
  [[nodiscard]] std::vector<std::shared_ptr<Version>> versions() const;

private:
  [[nodiscard]] std::shared_ptr<Version> load(std::size_t package) const;

  std::vector<std::string> paths_;
  Loader loader_;
  batch::Policy policy_;
  bool sequences_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Version>> versions_;
};

} // namespace ingot::serve

#pragma once

#include "serve/inference.hpp"
#include "serve/metrics.hpp"
#include "serve/sequences.hpp"

namespace ingot::serve {

/// The Open Inference Protocol over a repository's models, and their metrics. Thread-safe.
class Service {
public:
  /// Both must outlive it.
  Service(const Settings& settings, Repository& repository);

  /// For a Listener.
  [[nodiscard]] Site& site() { return site_; }

  void reload();
  /// Call it about once a second.
  void tidy() { sequences_.expire(); }
  /// From now on the server is not ready.
  void drain() { draining_ = true; }
  /// Whether a GPU's context is gone. The server is then neither live nor ready, and should exit.
  [[nodiscard]] bool lost() const { return lost_; }

private:
  HttpResponse route(const HttpRequest& request);
  HttpResponse route_model(const HttpRequest& request, std::span<const std::string> path);
  HttpResponse infer(const HttpRequest& request, const std::shared_ptr<Version>& version, const std::string& name);
  HttpResponse run(Inference& inference, Endpoint& endpoint, run::State* state, bool& began);
  void check_health(bool ready) const;

  Repository& repository_;
  Site site_;
  Sequences sequences_;
  Metrics metrics_;
  std::atomic<bool> draining_ = false;
  std::atomic<bool> lost_ = false;
};

} // namespace ingot::serve

#pragma once

#include <map>

#include "serve/http.hpp"
#include "serve/repository.hpp"

namespace ingot::serve {

/// What a server counts besides its batchers and its connections. Thread-safe.
class Metrics {
public:
  /// `model` is the name of an endpoint, so clients can't add labels.
  void count_inference(const std::string& model, int status, std::chrono::nanoseconds time);
  void count_reloads(std::size_t all, std::size_t failed);

  /// In Prometheus's text format.
  [[nodiscard]] std::string print(const Site& site, const Repository& repository, std::size_t sequences) const;

private:
  static constexpr std::array kBounds{0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025,
                                      0.05,   0.1,     0.25,   0.5,   1.0,    2.5,   5.0,  10.0};
  struct Inferences {
    std::map<int, std::uint64_t> statuses;
    std::array<std::uint64_t, kBounds.size() + 1> buckets{};
    double seconds = 0;
  };

  void print_inferences(std::ostream& out) const;

  mutable std::mutex mutex_;
  std::map<std::string, Inferences> models_;
  std::size_t reloads_ = 0;
  std::size_t failed_reloads_ = 0;
};

} // namespace ingot::serve

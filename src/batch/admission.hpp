#pragma once

#include <mutex>

#include "batch/request.hpp"
#include "run/model.hpp"

namespace ingot::batch {

/// Checks each request by itself, so that what it is told never depends on its company. Thread-safe.
class Admission {
public:
  Admission(const run::Model& model, std::size_t entry);

  /// Throws Fault::input for a request that the entry would refuse alone, or whose lengths or offsets lead outside its
  /// own tensors. Where requests combine, it also sets the key and the bounds, and places the outputs.
  void admit(Request& request);

private:
  /// Sets the variant, and returns the sizes of its outputs if requests combine.
  std::vector<std::vector<std::int64_t>> match(Request& request);
  [[nodiscard]] std::vector<std::int64_t> read_bounds(const Request& request, std::size_t index) const;
  [[nodiscard]] std::string key_of(const Request& request) const;

  const Entry& entry_;
  device::Device& device_;
  std::span<const run::Program> programs_;
  std::mutex mutex_;
  std::vector<run::Bindings> bindings_; ///< for each variant
};

} // namespace ingot::batch

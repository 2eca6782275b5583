#pragma once

// Where C meets C++: handles and status codes.

#include <ingot/ingot.h>

#include <memory>
#include <vector>

#include "api/structs.hpp"
#include "run/model.hpp"

struct ingot_model {
  std::shared_ptr<ingot::run::Model> model;
  std::vector<std::vector<const char*>> input_names;
  std::vector<std::vector<std::uint8_t>> input_written;
};

struct ingot_state {
  std::shared_ptr<ingot::run::Model> model; ///< first, so that it is released last
  std::unique_ptr<ingot::run::State> state;
};

struct ingot_results {
  ingot::run::Results results;
};

namespace ingot::api {

inline run::State* state_of(const ingot_state* handle) { return handle != nullptr ? handle->state.get() : nullptr; }

/// Records the exception in flight as this thread's last error, after `operation` unless that is null.
ingot_status report(const char* operation) noexcept;

template <class Body> ingot_status guarded(const char* operation, Body body) noexcept {
  try {
    body();
    return INGOT_OK;
  } catch (...) {
    return report(operation);
  }
}

} // namespace ingot::api

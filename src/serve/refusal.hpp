#pragma once

#include <stdexcept>

#include "base/error.hpp"

namespace ingot::serve {

/// An answer other than 200, with what the client is told.
class Refusal : public std::runtime_error {
public:
  Refusal(int status, const std::string& message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] int status() const { return status_; }

private:
  int status_;
};

template <class... Parts> [[noreturn, gnu::cold, gnu::noinline]] void refuse(int status, const Parts&... parts) {
  throw Refusal(status, concat(parts...));
}

/// The answer for the exception that is being handled.
Refusal current_refusal();

} // namespace ingot::serve

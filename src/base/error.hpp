#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace ingot {

/// Whose fault an error is. The C API turns it into a status code, and Python into an exception class.
enum class Fault : std::uint8_t {
  package,  ///< a file is unreadable, damaged, too new, or has nothing for this device
  input,    ///< a call's arguments, or new weights, do not fit the model
  device,   ///< the driver, a library or a kernel failed, or memory ran out
  argument, ///< the API was misused: a null handle, an unknown name, a bad option
  internal, ///< a bug in Ingot
  check,    ///< a kernel refused a value, in a call that waits
};

class Error : public std::runtime_error {
public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}

  [[nodiscard]] Fault fault() const noexcept { return fault_; }

private:
  Fault fault_;
};

/// Streams the parts into one string.
template <class... Parts> std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Throws an Error whose message is the parts, streamed. Kept out of line so that checks cost hot paths little.
template <class... Parts> [[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  throw Error(fault, concat(parts...));
}

} // namespace ingot

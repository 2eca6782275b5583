#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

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

/// Refers to anything that can be streamed. Without it, each of hundreds of messages would have its own copy of a
/// stream's code, which came to a sixth of the library.
class Streamable {
public:
  template <class T> explicit Streamable(const T& value) {
    if constexpr (std::is_array_v<T>) {
      value_ = value;
      print_ = print_text;
    } else {
      value_ = reinterpret_cast<const void*>(&value);
      print_ = print_value<T>;
    }
  }

  [[gnu::noinline]] static std::string join(std::initializer_list<Streamable> parts) {
    std::ostringstream text;
    for (const Streamable& part : parts) {
      part.print_(text, part.value_);
    }
    return text.str();
  }

  [[noreturn, gnu::cold, gnu::noinline]] static void raise(Fault fault, std::initializer_list<Streamable> parts) {
    throw Error(fault, join(parts));
  }

private:
  static void print_text(std::ostream& text, const void* value) { text << static_cast<const char*>(value); }
  template <class T> static void print_value(std::ostream& text, const void* value) {
    // A manipulator is a function, which can't be const.
    text << std::as_const(*reinterpret_cast<T*>(const_cast<void*>(value)));
  }

  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

/// Streams the parts into one string.
template <class... Parts> std::string concat(const Parts&... parts) { return Streamable::join({Streamable(parts)...}); }

/// Throws an Error whose message is the parts, streamed. Kept out of line so that checks cost hot paths little.
template <class... Parts> [[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  Streamable::raise(fault, {Streamable(parts)...});
}

} // namespace ingot

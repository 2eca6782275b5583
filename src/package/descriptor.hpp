#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "base/error.hpp"

namespace ingot {

/// Owns what open() returned, which may be -1.
class Descriptor {
public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) {
      ::close(number_);
    }
  }

  [[nodiscard]] int get() const { return number_; }

private:
  int number_;
};

/// Reports errno, as in "cannot open model.ingot: No such file or directory".
[[noreturn]] inline void fail_file(const char* verb, const std::string& path) {
  const int code = errno;
  fail(Fault::package, "cannot ", verb, " ", path, ": ", std::generic_category().message(code));
}

} // namespace ingot

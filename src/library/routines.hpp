#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "device/launch.hpp"

namespace ingot::library {

/// The scratch memory that each call of a library is given.
inline constexpr std::int64_t kWorkspaceBytes = std::int64_t{4} << 20;

/// A library's most recent answers, refusals included.
template <class Shape> class Routines {
public:
  explicit Routines(std::size_t capacity) : capacity_(capacity) {}

  template <class Make> std::shared_ptr<const device::Routine> find(const Shape& shape, const Make& make) {
    auto found = entries_.find(shape);
    if (found == entries_.end()) {
      if (entries_.size() >= capacity_) {
        std::erase_if(entries_, [&](const auto& entry) { return clock_ - entry.second.used >= capacity_ / 2; });
      }
      found = entries_.emplace(shape, Entry{make()}).first;
    }
    found->second.used = ++clock_;
    return found->second.routine;
  }

private:
  struct Entry {
    std::shared_ptr<const device::Routine> routine;
    std::uint64_t used = 0;
  };

  std::size_t capacity_;
  std::map<Shape, Entry> entries_;
  std::uint64_t clock_ = 0;
};

} // namespace ingot::library

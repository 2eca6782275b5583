#pragma once

#include "device/cpu/tile/routines/routines.hpp"

namespace ingot::tile {

/// The memory that one load, store or atomic may touch: that of the argument which its pointers derive from. Where
/// that is unknown, as after a cast from an integer, it is that of any argument.
class Bounds {
public:
  /// `verb` names the access in an error.
  Bounds(const Step& step, const Frame& frame, const char* verb)
      : access_(step.get<Access>()), arguments_(frame.arguments), verb_(verb),
        origin_(*step.input<uint32_t>(frame, Access::origin)) {
    if (origin_ < arguments_.size()) {
      use(arguments_[origin_]);
    }
  }

  [[nodiscard]] bool holds(uint64_t address, uint64_t bytes) const {
    // With `&&`, no loop over this would vectorise.
    return static_cast<bool>(static_cast<int>(address - begin_ < size_) &
                             static_cast<int>(bytes <= size_ - (address - begin_)));
  }

  /// Throws Fault::device unless the element at `address` may be touched.
  void check(uint64_t address, uint64_t item) {
    if (!holds(address, item)) [[unlikely]] {
      use(search(access_, arguments_, verb_, origin_, address));
    }
  }

  template <class T> static T* pointer(uint64_t address) { return reinterpret_cast<T*>(address); }

private:
  void use(const Argument& argument) {
    begin_ = argument.begin;
    size_ = argument.end > argument.begin ? argument.end - argument.begin : 0;
  }

  // Static, so that no pointer to the object escapes and it can live in registers.
  [[gnu::noinline]] static const Argument& search(const Access& access, std::span<const Argument> arguments,
                                                  const char* verb, uint32_t origin, uint64_t address);

  const Access& access_;
  std::span<const Argument> arguments_;
  const char* verb_;
  uint32_t origin_;
  uint64_t begin_ = 0;
  uint64_t size_ = 0;
};

/// " at file.py:12", or nothing.
inline std::string at_source(std::string_view source) { return source.empty() ? "" : " at " + std::string(source); }

} // namespace ingot::tile

// A kernel as it runs: a list of steps over registers, each of which holds a tile.
//
// A register's elements are 4 or 8 bytes. Narrower integers are held sign-extended in 32 bits, so that true is -1, and
// narrower floats as the float of the same value. A register has room for at least `lanes` elements, so no routine
// needs a tail loop, and one that holds a single value holds `lanes` copies of it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/cpu/tile/program.hpp"

namespace ingot::tile {

constexpr int lane_bits = 4;
constexpr uint32_t lanes = 1U << lane_bits;
constexpr size_t register_alignment = 64;
constexpr size_t max_inputs = 8;

struct Step;

/// What one thread holds while it runs programs of one launch.
struct Frame {
  std::byte* registers = nullptr;
  std::span<const Argument> arguments;
  std::array<int32_t, 3> id{};
  std::array<int32_t, 3> grid{};
};

using Routine = void (*)(const Step&, Frame&);

enum class Flow : uint8_t {
  next,        ///< runs the routine
  jump,        ///< goes forward to the target
  jump_unless, ///< does so when input 0 is false
  repeat,      ///< goes back to the start of a loop
  poll,        ///< likewise, in a loop that may be waiting for another program
};

struct Input {
  uint32_t at = 0; ///< in bytes, among the registers
  /// An element-wise routine reads the lanes for its result's element `i` from element `(i >> shift) & keep`.
  uint32_t shift = 0;
  uint32_t keep = 0;
};

struct Step {
  Routine routine = nullptr;
  Flow flow = Flow::next;
  uint32_t target = 0;
  uint32_t out = 0;
  uint32_t count = 1; ///< the elements of the result
  std::array<Input, max_inputs> in{};
  std::shared_ptr<const void> settings; ///< of a type that the routine names

  template <class T> [[nodiscard]] const T* input(const Frame& frame, size_t index) const {
    return reinterpret_cast<const T*>(frame.registers + in[index].at);
  }
  template <class T> [[nodiscard]] T* output(const Frame& frame) const {
    return reinterpret_cast<T*>(frame.registers + out);
  }
  template <class T> [[nodiscard]] const T& get() const { return *static_cast<const T*>(settings.get()); }
};

struct Executable {
  std::vector<std::string> strings; ///< the kernel's name, then the others that steps point into
  std::vector<std::string> params;
  std::vector<Step> steps;
  uint32_t program_start = 0; ///< the steps before it depend on no program, and run once on each thread
  size_t register_bytes = 0;
  uint64_t cost = 0;  ///< a guess at one program's time, in cycles
  bool polls = false; ///< a program may wait for another
};

/// Runs every program of a grid that has at least one. The arguments match the parameters in number.
void launch(const Executable& executable, std::array<int32_t, 3> grid, std::span<const Argument> arguments);

} // namespace ingot::tile

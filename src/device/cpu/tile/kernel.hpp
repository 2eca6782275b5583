// A tile program as its file spells it. docs/internals/tile-format.md gives the meaning of everything here.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace ingot::tile {

constexpr int max_index_bits = 20;
constexpr int max_rank = 32;

enum class Element : uint8_t { i1, i8, i16, i32, i64, f8e4m3, f8e5m2, f16, bf16, f32, f64, ptr };

constexpr bool is_integer(Element element) { return element <= Element::i64; }
constexpr bool is_float(Element element) { return element > Element::i64 && element < Element::ptr; }
constexpr int width(Element element) {
  return std::array{1, 8, 16, 32, 64, 8, 8, 16, 16, 32, 64, 64}[static_cast<size_t>(element)];
}
constexpr const char* name_of(Element element) {
  return std::array{
      "i1", "i8", "i16", "i32", "i64", "f8e4m3", "f8e5m2", "f16", "bf16", "f32", "f64", "ptr"}[static_cast<size_t>(
      element)];
}

/// Every size is a power of two, so each axis owns a run of the bits of an element's row-major index.
struct Shape {
  int rank = 0;
  std::array<uint8_t, max_rank> bits{}; ///< log2 of each size, and 0 past the rank

  /// The position of the lowest index bit of `axis`; for -1, how many bits an index has.
  [[nodiscard]] int shift(int axis) const {
    int sum = 0;
    for (int later = axis + 1; later < rank; ++later) {
      sum += bits[later];
    }
    return sum;
  }
  [[nodiscard]] uint32_t size(int axis) const { return 1U << bits[axis]; }
  [[nodiscard]] uint32_t mask(int axis) const { return (size(axis) - 1) << shift(axis); }
  [[nodiscard]] uint32_t mask() const { return (1U << shift(-1)) - 1; }
  bool operator==(const Shape&) const = default;
};

struct Type {
  Element element = Element::i32;
  Shape shape;
  bool operator==(const Type&) const = default;
};

enum class Opcode : uint8_t {
  constant,
  iota,
  program_id,
  program_count,
  map,
  convert,
  reshape,
  broadcast,
  transpose,
  join,
  split,
  offset,
  load,
  store,
  atomic,
  dot,
  reduce,
  scan,
  gather,
  histogram,
  assertion,
  print,
  block,
  loop,
  when,
  jump
};

enum class Conversion : uint8_t { as_signed, as_unsigned, toward_zero, bits };
enum class Atomic : uint8_t { exchange, compare, add, min, max, umin, umax, bit_and, bit_or, bit_xor };
enum class Notation : uint8_t { decimal, unsigned_decimal, hexadecimal };

/// Values are indices into Kernel::values.
struct Instruction {
  Opcode opcode = Opcode::constant;
  uint32_t source = 0; ///< an index into Kernel::strings
  std::vector<uint32_t> results;
  std::vector<uint32_t> operands;
  std::vector<uint64_t> immediates;
  std::vector<uint32_t> parameters; ///< what a loop or a combiner defines for its body
  std::vector<Instruction> body;
};

struct Kernel {
  std::vector<std::string> strings; ///< the first is the kernel's name
  std::vector<Type> values;
  std::vector<uint32_t> parameters;
  std::vector<Instruction> body;
};

/// Decodes a program, checking its syntax, its limits and that every value is defined before its use.
Kernel read(std::span<const std::byte> binary);

/// Checks the types, immediates and control flow of what `read` returned. Both throw Fault::package.
void verify(const Kernel& kernel);

} // namespace ingot::tile

// Steps before their registers have addresses.
#pragma once

#include <vector>

#include "device/cpu/tile/executable.hpp"

namespace ingot::tile {

constexpr uint32_t no_register = ~uint32_t{0};

struct Use {
  uint32_t reg = no_register;
  Input input; ///< `at` counts from the register's start
};

struct Node {
  enum class Kind : uint8_t {
    pure,     ///< its result depends only on its inputs
    read,     ///< must stay where it is, unless nothing uses it
    observe,  ///< a read that may see another program's write
    copy,     ///< sets a register that several nodes write
    write,    ///< has an effect
    exchange, ///< has an effect, and may see another program's
    label,
    jump,
  };

  Kind kind = Kind::pure;
  Step step; ///< `target` is a label's number
  uint32_t out = no_register;
  std::vector<Use> in;
  uint32_t overwritable = 0; ///< the inputs, as bits, whose register may also take the result
  uint64_t cost = 0;
};

struct Code {
  std::vector<Node> nodes;
  std::vector<uint32_t> register_bytes;
  uint32_t labels = 0;
  uint32_t program_label = 0; ///< where the part that each program runs starts
};

/// Drops what is never used, and gives registers addresses so that those alive at once do not overlap.
void assemble(Code code, Executable& executable);

} // namespace ingot::tile

#include "device/cpu/tile/routines/bounds.hpp"

#include "base/error.hpp"

namespace ingot::tile {

const Argument& Bounds::search(const Access& access, std::span<const Argument> arguments, const char* verb,
                               uint32_t origin, uint64_t address) {
  if (origin < arguments.size()) {
    const Argument& argument = arguments[origin];
    fail(Fault::device, verb, " out of bounds", at_source(access.source), ": ", access.item, " bytes at offset ",
         static_cast<int64_t>(address - argument.bits), " of argument ", origin, ", which reaches from offset ",
         static_cast<int64_t>(argument.begin - argument.bits), " to ",
         static_cast<int64_t>(argument.end - argument.bits));
  }
  for (const Argument& argument : arguments) {
    if (address >= argument.begin && address < argument.end && access.item <= argument.end - address) {
      return argument;
    }
  }
  fail(Fault::device, verb, " out of bounds", at_source(access.source), ": the ", access.item, " bytes at address 0x",
       std::hex, address, " are in none of the kernel's arguments");
}

} // namespace ingot::tile

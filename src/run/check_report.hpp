#pragma once

#include "device/memory.hpp"
#include "run/program.hpp"

namespace ingot::run {

/// Where a GPU's kernels write the first check that fails, in place of ending the context. It is in pinned memory, so
/// reading it costs no copy. docs/internals/format.md has the layout.
class CheckReport {
public:
  /// Empties it, and returns its address for the kernels. No earlier call's work may be running. Needs a Scope.
  std::uint64_t open(device::Device& device);
  /// Throws Fault::check if a kernel has written to it. Call it once the work is done.
  void raise(const Functions& functions) const;

private:
  device::Memory memory_;
};

} // namespace ingot::run

// The tile executor: runs a kernel in the format of docs/internals/tile-format.md on the host's cores.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace ingot::tile {

/// One kernel argument: a scalar's bit pattern in the low bytes of `bits`, or a pointer's address there together with
/// the bytes [begin, end) that the kernel may touch through it. A null pointer has an empty range.
struct Argument {
  uint64_t bits = 0;
  uintptr_t begin = 0;
  uintptr_t end = 0;
};

struct Executable;

/// A verified kernel, ready to run. It is immutable, and copies share their code.
class Program {
public:
  /// Verifies the whole of `binary` and keeps no reference to it. Throws Fault::package when it is not valid.
  static Program parse(std::span<const std::byte> binary);

  [[nodiscard]] const std::string& name() const;

  /// The parameter types, as a plan spells them: "ptr", "i32", "f32" and so on. Integers are "i" whatever their sign,
  /// and a boolean is an "i8".
  [[nodiscard]] const std::vector<std::string>& params() const;

  /// Runs every program of the grid and returns when all are done. Any number of threads may call it at once.
  /// Throws Fault::device, naming the kernel and its source line, for an access out of bounds or a failed assertion,
  /// and Fault::argument for a wrong number of arguments or a grid that a GPU would refuse.
  void run(std::array<int64_t, 3> grid, std::span<const Argument> arguments) const;

private:
  explicit Program(std::shared_ptr<const Executable> executable);

  std::shared_ptr<const Executable> executable_;
};

/// How many threads a launch may use: INGOT_NUM_THREADS, or else the cores that this process may run on.
int thread_count();

} // namespace ingot::tile

#pragma once

#include <functional>

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// A tensor's elements in row-major order, as memory holds them.
using Bytes = std::vector<std::byte>;

/// What the interpreter asks of its caller.
struct Surroundings {
  std::function<std::int64_t(int)> symbol;
  std::function<double(int)> real;
  std::function<Bytes(int)> input;
  /// Runs the step of this number, which writes into some of its operands.
  std::function<void(int, std::vector<Bytes>&)> step;
};

/// Defines what a program means, one node after another and slowly. Gives Program::results().
/// A check that fails throws Fault::input.
std::vector<Bytes> interpret(const Program& program, const Surroundings& surroundings);

} // namespace ingot::compiler

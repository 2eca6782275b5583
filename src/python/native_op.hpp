#pragma once

// PyTorch ops that launch a kernel with no Python: op(int form, int[] grid, arguments...) -> ().

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "python/native_kernel.hpp"

namespace ingot::python {

/// A list of compiled kernels, of which a call launches the first that accepts its arguments.
using Kernels = std::vector<std::shared_ptr<const NativeKernel>>;

/// Null if none does.
const NativeKernel* choose(const Kernels& kernels, std::span<const Operand> operands);

class NativeOp;

/// Keeps its kernels behind an op, under a number of its own, for as long as it lives.
class NativeForm {
public:
  NativeForm(std::size_t slot, const std::vector<std::shared_ptr<NativeKernel>>& kernels);
  NativeForm(const NativeForm&) = delete;
  NativeForm& operator=(const NativeForm&) = delete;
  ~NativeForm();

  [[nodiscard]] std::int64_t id() const { return id_; }
  [[nodiscard]] const Kernels& kernels() const { return *kernels_; }

private:
  NativeOp* op_;
  std::int64_t id_;
  std::shared_ptr<const Kernels> kernels_;
};

/// PyTorch turns an op's exception into a RuntimeError of its text. This throws the original, if this thread has one.
void rethrow_op_fault();

} // namespace ingot::python

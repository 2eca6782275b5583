#pragma once

// One compiled kernel behind a PyTorch op: what it assumes of the op's arguments, and its launch.

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "python/torch_abi.hpp"

namespace ingot::python {

/// An argument of a call. A tensor's `word` is its address.
struct Operand {
  Word word = 0;
  void* tensor = nullptr;
  std::int32_t dtype = 0;
  std::int32_t device_type = 0;
  std::int32_t device_index = 0;
};

/// Of an AtenTensorHandle, which must outlive the result.
Operand tensor_operand(void* tensor);

/// Throws Fault::input unless a grid may have this many axes.
void check_axes(std::size_t axes);

/// What compiling took for granted about one argument. A tensor has a dtype, and an integer a range.
struct Assumption {
  std::int32_t dtype = -1;
  std::int64_t item_bytes = 0;
  std::int64_t low = INT64_MIN;
  std::int64_t high = INT64_MAX;
  std::uint64_t multiple = 1; ///< a power of two
};

/// Where a parameter of the compiled code comes from: an argument, workspace, or neither, which gives zero.
struct Source {
  std::int64_t argument = -1;
  std::int64_t bytes_per_program = 0;
};

/// Thread-safe.
class NativeKernel {
public:
  NativeKernel(device::Device& device, const Kernel& kernel, std::span<const std::byte> binary,
               std::vector<Assumption> assumptions, std::vector<Source> sources);

  [[nodiscard]] bool accepts(std::span<const Operand> operands) const;
  /// On PyTorch's current stream. The operands must be ones that it accepts.
  void launch(std::array<std::int64_t, 3> grid, std::span<const Operand> operands) const;

private:
  [[nodiscard]] TorchHandle workspace(std::int64_t bytes, std::uint64_t& address) const;
  [[nodiscard]] device::Extent storage(const Operand& operand, const Assumption& assumption) const;

  const TorchAbi& torch_ = TorchAbi::get();
  device::Device& device_;
  std::int32_t device_type_;
  std::unique_ptr<device::Function> function_;
  std::vector<Assumption> assumptions_;
  std::vector<Source> sources_;
};

} // namespace ingot::python

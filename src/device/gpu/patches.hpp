#pragma once

#include "device/gpu/gpu_device.hpp"

namespace ingot::device {

/// Changes to the nodes of a graph, which one kernel makes through the driver's functions for the device.
class Patches {
public:
  /// The kernel's parameter.
  struct Batch {
    static constexpr std::size_t kMost = 408;
    std::uint64_t count = 0;
    std::array<cuda::Handle, kMost> nodes{};
    std::array<std::uint64_t, kMost> values{}; ///< a grid has its axes at bits 0, 32 and 48
    std::array<std::uint32_t, kMost> places{}; ///< a parameter's offset, with its size from bit 16 on; 0 for a grid
  };

  /// `size` is at most 8.
  void set_parameter(cuda::Handle node, std::size_t offset, std::size_t size, std::uint64_t value) {
    add(node, offset | size << 16U, value);
  }
  void set_grid(cuda::Handle node, const std::array<std::uint32_t, 3>& grid) {
    add(node, 0, grid[0] | std::uint64_t{grid[1]} << 32U | std::uint64_t{grid[2]} << 48U);
  }
  [[nodiscard]] bool empty() const { return count_ == 0; }
  /// Queues all the changes so far, and forgets them.
  void apply(const PatchKernel& kernel, Stream stream);

private:
  void add(cuda::Handle node, std::size_t place, std::uint64_t value);

  std::vector<Batch> batches_;
  std::size_t count_ = 0;
};

/// In a module of its own, so that a model of fixed sizes never waits for the driver to compile it.
class PatchKernel {
public:
  explicit PatchKernel(GpuDevice& device);
  void launch(Patches::Batch& batch, Stream stream) const;

private:
  const Driver& driver_;
  GpuHandle module_;
  cuda::Handle function_ = nullptr;
};

} // namespace ingot::device

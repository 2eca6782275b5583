#pragma once

#include <array>
#include <span>
#include <string_view>

#include "device/gpu/builtins.hpp"
#include "device/gpu/gpu_device.hpp"

namespace ingot::device {

/// A kernel in a module of its own, checked against the device and against its description.
class GpuFunction final : public Function {
public:
  GpuFunction(GpuDevice& device, const Kernel& kernel, std::span<const std::byte> binary,
              std::int64_t max_blocks = kMaxBlocks);

  [[nodiscard]] cuda::Handle handle() const { return handle_; }
  /// Where each parameter lies among the bytes of a launch. HIP does not tell.
  struct Place {
    std::size_t offset = 0;
    std::size_t bytes = 0;
  };
  [[nodiscard]] std::span<const Place> places() const { return places_; }

private:
  void configure(GpuDevice& device);
  void check_parameters(const Driver& driver);

  GpuHandle module_;
  cuda::Handle handle_ = nullptr;
  std::vector<Place> places_;
};

/// Throws Fault::package unless parameter `index` is of `bytes` bytes, as the kernel's code has it; 0 for none.
void check_parameter(const Kernel& kernel, std::size_t index, std::size_t bytes);

/// A kernel's launch in the driver's terms, for a stream or a graph alike. It points into its Launch and into storage
/// of the thread, so use it before making the next one.
class KernelCall {
public:
  /// Any kind but a library call. Kind::nothing gives a kernel that does nothing.
  KernelCall(GpuDevice& device, const Launch& launch);
  /// At most Builtins::kMaxRanges.
  KernelCall(GpuDevice& device, std::span<const CopyRange> ranges);
  KernelCall(GpuDevice& device, const StridedCopy& copy);

  void launch(Stream stream) const;

  [[nodiscard]] const cuda::KernelNodeParams& node() const { return node_; }
  /// Those that a graph's node needs too.
  [[nodiscard]] std::span<const cuda::LaunchAttribute> attributes() const {
    return std::span(attributes_).first(attribute_count_);
  }

private:
  void set_kernel(const Launch& launch);
  void set_copies(std::span<const CopyRange> ranges);
  /// Returns the kernel's one parameter, to fill in.
  std::span<std::uint64_t> set_builtin(cuda::Handle function, std::int64_t threads);

  GpuDevice& device_;
  std::string_view name_ = "fill or copy";
  cuda::KernelNodeParams node_;
  std::array<cuda::LaunchAttribute, 3> attributes_;
  unsigned attribute_count_ = 0;
  bool early_ = false;
};

} // namespace ingot::device

#pragma once

#include <mutex>
#include <vector>

#include "device/device.hpp"
#include "device/gpu/driver.hpp"

namespace ingot::device {

class Builtins;
class DecideKernel;
class PatchKernel;

std::vector<Info> list_gpus(const Driver& driver);

/// One GPU, through its primary context, which it shares with PyTorch and the CUDA runtime and never releases.
class GpuDevice : public Device {
public:
  GpuDevice(const Driver& driver, const Info& info);
  GpuDevice(const GpuDevice&) = delete;
  GpuDevice& operator=(const GpuDevice&) = delete;
  ~GpuDevice() override;

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] cuda::Handle context() const { return context_; }
  /// Loads them on first use.
  const Builtins& builtins();
  const PatchKernel& patch_kernel();
  const DecideKernel& decide_kernel();

  std::byte* allocate(std::int64_t bytes) override;
  void release(std::byte* data) noexcept override;
  std::unique_ptr<Arena> make_arena() override;
  std::unique_ptr<Function> load(const Kernel& kernel, std::span<const std::byte> binary) override;
  void launch(const Launch& launch, Stream stream) override;
  void copy(const CopyRange& range, Stream stream) override;
  void copy_many(std::span<const CopyRange> ranges, Stream stream) override;
  void copy_strided(const View& to, const View& from, Stream stream) override;
  std::byte* allocate_pinned(std::int64_t bytes) override;
  void release_pinned(std::byte* data) noexcept override;
  Stream create_stream() override;
  void destroy_stream(Stream stream) noexcept override;
  bool reads_late(const std::byte* host) override;
  Queue inspect(Stream stream) override;
  Queue background() override;
  std::weak_ptr<void> watch_capture(Stream stream) override;
  void synchronize(Stream stream) override;
  void drain() override;
  std::unique_ptr<Fence> make_fence() override;
  std::unique_ptr<Timer> make_timer() override;
  void warm_up() override { builtins(); }
  EncodedTensorMap encode(const TensorMapShape& shape) override;
  std::unique_ptr<Graph> build_graph(std::span<const Launch> nodes, std::span<const Edge> edges, Patcher patcher,
                                     Stream stream) override;
  std::unique_ptr<Graph> build_flow(std::span<const FlowNode> nodes) override;

private:
  std::uint64_t enter() noexcept override;
  void leave(std::uint64_t token) noexcept override;

  const Driver& driver_;
  cuda::Handle context_ = nullptr;
  std::mutex mutex_; ///< for the next four, which are made on first use
  std::unique_ptr<Builtins> builtins_;
  std::unique_ptr<PatchKernel> patch_kernel_;
  std::unique_ptr<DecideKernel> decide_kernel_;
  Stream background_ = nullptr;
};

/// Writes the graph to the folder that INGOT_DUMP_GRAPHS names, if it names one.
void dump_graph(const Driver& driver, cuda::Handle graph);

/// Owns one of the driver's handles, and destroys it with its device current.
class GpuHandle {
public:
  using Destroy = cuda::Result (*)(void*);

  GpuHandle(GpuDevice& device, Destroy destroy) : device_(device), destroy_(destroy) {}
  GpuHandle(const GpuHandle&) = delete;
  GpuHandle& operator=(const GpuHandle&) = delete;
  ~GpuHandle() {
    if (handle_ != nullptr) {
      const Scope scope(device_);
      destroy_(handle_);
    }
  }

  [[nodiscard]] cuda::Handle get() const { return handle_; }
  /// For the call that creates it.
  cuda::Handle* out() { return &handle_; }

private:
  GpuDevice& device_;
  Destroy destroy_;
  cuda::Handle handle_ = nullptr;
};

} // namespace ingot::device

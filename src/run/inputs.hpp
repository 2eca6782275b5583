#pragma once

#include <ingot/ingot.h>

#include <span>
#include <vector>

#include "run/bindings.hpp"

namespace ingot::run {

/// Gets one call's tensors to where the steps expect them, and back. For a call, use the functions in this order.
class Inputs {
public:
  Inputs(const Program& program, device::Device& device, Bindings& bindings);

  /// Takes inputs that match(), and keeps what it needs of them. Throws Fault::input when a written one overlaps.
  void take(std::span<const ingot_value> inputs);

  /// Sets the size of each input's slot, and returns whether any changed. With `may_stage`, small inputs go through the
  /// arena when their addresses keep changing: one copy then replaces a patch of every node that reads them.
  bool size_slots(std::span<std::int64_t> sizes, bool graphs, bool may_stage);

  /// `arena` and `offsets` give the slots' addresses.
  void place(std::byte* arena, std::span<const std::int64_t> offsets);

  void copy_in(const device::Queue& queue);
  void copy_back(device::Stream stream) const;
  /// Waits until all host memory has been read, so that the caller may reuse it. Needed after a failure too.
  void await_uploads() noexcept {
    if (uploading_) [[unlikely]] {
      finish_uploads();
    }
  }

  /// The input in its expected layout in host memory, if a read can take it from there; else nothing.
  [[nodiscard]] device::Extent on_host(std::size_t input) const { return tensors_[input].host; }
  /// The number of an input whose memory may meet `extent`, or -1.
  [[nodiscard]] int overlapping(const device::Extent& extent) const;

private:
  enum class Route : std::uint8_t { direct, staged, strided, host };

  struct Tensor {
    device::View given;
    device::View expected; ///< its `data` is set where the tensor is copied
    std::int64_t bytes = 0;
    std::byte* begin = nullptr; ///< this and the next: what the given one spans
    std::byte* end = nullptr;
    bool laid_out = false;  ///< it has the expected strides
    bool stageable = false; ///< direct, small and never written
    Route route = Route::direct;
    device::Extent host;
    std::vector<std::byte> packed;
  };

  void take_tensor(std::size_t index, const ingot_tensor& source);
  void check_written(std::size_t index) const;
  void upload(std::size_t index, const device::Queue& queue);
  void finish_uploads() noexcept;

  const Program& program_;
  device::Device& device_;
  Bindings& bindings_;
  std::vector<std::uint32_t> used_; ///< the inputs that some step touches
  std::vector<Tensor> tensors_;
  std::vector<device::CopyRange> staged_;
  std::unique_ptr<device::Fence> uploads_; ///< behind the last copy from pinned memory
  bool uploading_ = false;
  std::uint64_t addresses_ = 0; ///< a hash of the last call's
  unsigned restless_ = 0;       ///< how many more calls to stage
};

} // namespace ingot::run

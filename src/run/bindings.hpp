#pragma once

#include <bit>
#include <unordered_map>
#include <vector>

#include "device/device.hpp"
#include "run/program.hpp"

namespace ingot::run {

constexpr std::uint64_t extend_hash(std::uint64_t hash, std::uint64_t word) {
  return (std::rotl(hash, 23) ^ word) * 0x9e3779b97f4a7c15U;
}

/// A range of a segment's steps.
struct Part {
  std::uint32_t begin = 0;
  std::uint32_t end = 0;
};

/// The launch records of one segment.
struct BoundSegment {
  std::vector<device::Launch> launches;
  std::vector<std::uint64_t> made_at; ///< for each launch, the value of `clock` when it was last made
  std::uint64_t clock = 0;
  std::uint32_t lanes = kMaxLanes;
  /// What has changed since the records of its head were made, and since those of the rest.
  Sources stale_head{~std::uint64_t{0}, ~std::uint64_t{0}};
  Sources stale = stale_head;

  [[nodiscard]] Part whole() const { return {0, static_cast<std::uint32_t>(launches.size())}; }
  [[nodiscard]] std::span<const device::Launch> of(Part part) const {
    return std::span(launches).subspan(part.begin, part.end - part.begin);
  }
};

/// A program's symbols and addresses in one context, and the launch records that follow from them. They last from call
/// to call, and a record is made again only when something that it depends on has changed.
class Bindings {
public:
  Bindings(const Program& program, device::Device& device);

  [[nodiscard]] Values& values() { return values_; }
  /// Call it after setting symbols. Returns the mask of those that changed.
  std::uint64_t update() {
    const std::uint64_t changed = values_.update();
    changed_.symbols |= changed;
    return changed;
  }

  [[nodiscard]] const device::Extent& slot(std::size_t index) const { return slots_[index]; }
  void set_slot(std::size_t index, device::Extent extent) {
    if (slots_[index] != extent) {
      slots_[index] = extent;
      changed_.buffers |= program_.slot_bits[index];
    }
  }

  /// The address at which kernels report a failed check, or 0 for them to assert.
  void set_report(std::uint64_t address) {
    if (std::exchange(report_, address) != address) {
      changed_ = {~std::uint64_t{0}, ~std::uint64_t{0}};
    }
  }

  /// The operand's address, after checking that `bytes` from there lie inside `buffer`.
  [[nodiscard]] std::byte* address(const Operand& operand, std::int64_t bytes, const device::Extent& buffer) const;
  [[nodiscard]] std::byte* address(const Operand& operand, std::int64_t bytes) const {
    return address(operand, bytes, slots_[operand.buffer]);
  }

  /// Brings a segment's records up to date, checking grids and arguments. Launches nothing.
  void bind(std::size_t segment);
  /// The same for its head alone.
  void bind_head(std::size_t segment);
  [[nodiscard]] const BoundSegment& segment(std::size_t index) const { return segments_[index]; }
  /// A hash of the sizes that the segment depends on; 0 when there are none.
  [[nodiscard]] std::uint64_t size_key(std::size_t segment) const;

private:
  void bind_part(std::size_t segment, Part part, Sources& stale);
  void bind_step(const Step& step, std::uint32_t workspace, device::Launch& launch) const;
  void bind_kernel(const Step& step, const KernelLaunch& call, device::Launch& launch) const;
  bool bind_cudnn(const Step& step, const CudnnCall& call, std::uint32_t workspace, device::Launch& launch) const;
  bool bind_matmul(const Step& step, const MatmulCall& call, std::uint32_t workspace, device::Launch& launch) const;
  [[nodiscard]] std::uint64_t pointer(const Operand& operand) const {
    return device::to_word(slots_[operand.buffer].data) + static_cast<std::uint64_t>(values_.integer(operand.offset));
  }

  const Program& program_;
  device::Device& device_;
  Values values_;
  std::vector<device::Extent> slots_;
  std::vector<BoundSegment> segments_;
  Sources changed_;
  std::uint64_t report_ = 0;
  /// Each map as it was last encoded. A new size leaves those of weights as they are.
  mutable std::unordered_map<const TensorMap*, std::pair<device::TensorMapShape, device::EncodedTensorMap>> encoded_;
};

/// The bytes from the first element of a strided tensor to the end of its last, or -1 when that is not a size.
std::int64_t reach_bytes(std::span<const std::int64_t> sizes, std::span<const std::int64_t> strides, std::int64_t item);

/// Makes the launch that call of a library, and says whether there is one.
bool use_routine(std::shared_ptr<const device::Routine> routine, std::span<const std::uint64_t> args,
                 device::Launch& launch);

} // namespace ingot::run

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace ingot::device {

/// A strided tensor. Strides are in elements and may be zero or negative.
struct View {
  std::byte* data = nullptr;
  bool on_host = false;
  std::int64_t item = 1;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;

  [[nodiscard]] std::int64_t elements() const;
  /// The first byte that it touches and the one past its last, counted from `data`. Both are 0 when it is empty.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> span() const;
  /// Whether two of its elements may share memory.
  [[nodiscard]] bool may_overlap_itself() const;
};

/// Throws Fault::input when the tensor would have more elements than any memory holds.
std::vector<std::int64_t> row_major_strides(std::span<const std::int64_t> sizes);

/// A copy between two views of one shape, in as few axes and as wide units as their layouts allow.
struct StridedCopy {
  struct Axis {
    std::int64_t size;
    std::int64_t to; ///< this and the next: strides in bytes
    std::int64_t from;
  };
  static constexpr std::size_t kMaxAxes = 16;

  /// Neither view may be empty. Throws Fault::input when more than kMaxAxes remain.
  StridedCopy(const View& to_view, const View& from_view);

  [[nodiscard]] std::int64_t units() const;
  /// Whether it copies one run of consecutive bytes.
  [[nodiscard]] bool contiguous() const { return rank == 1 && axes[0].to == unit && axes[0].from == unit; }

  std::byte* to;
  const std::byte* from;
  std::int64_t unit = 1; ///< 1 to 16 bytes; divides both addresses and every stride
  std::size_t rank = 0;
  std::array<Axis, kMaxAxes> axes{}; ///< innermost first
};

/// Both views are in host memory.
void copy_on_host(const View& to, const View& from);

} // namespace ingot::device

#include "device/view.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/error.hpp"
#include "device/launch.hpp"

namespace ingot::device {
namespace {

std::int64_t multiply_add(std::int64_t a, std::int64_t b, std::int64_t c) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 56;
  std::int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result) || result > kLimit ||
      result < -kLimit) {
    fail(Fault::input, "a tensor's sizes or strides are beyond any memory");
  }
  return result;
}

template <std::size_t Unit> void copy_row(std::byte* to, const std::byte* from, const StridedCopy::Axis& axis) {
  for (std::int64_t i = 0; i < axis.size; ++i) {
    std::memcpy(to + (i * axis.to), from + (i * axis.from), Unit);
  }
}

void copy_axes(const StridedCopy& copy, std::size_t rank, std::byte* to, const std::byte* from) {
  const StridedCopy::Axis& axis = copy.axes[rank - 1];
  if (rank > 1) {
    for (std::int64_t i = 0; i < axis.size; ++i) {
      copy_axes(copy, rank - 1, to + (i * axis.to), from + (i * axis.from));
    }
  } else if (axis.to == copy.unit && axis.from == copy.unit) {
    std::memcpy(to, from, static_cast<std::size_t>(axis.size * copy.unit));
  } else {
    constexpr std::array kRows{copy_row<1>, copy_row<2>, copy_row<4>, copy_row<8>, copy_row<16>};
    kRows[static_cast<std::size_t>(std::countr_zero(static_cast<std::uint64_t>(copy.unit)))](to, from, axis);
  }
}

} // namespace

std::int64_t View::elements() const {
  if (std::ranges::count(sizes, 0) != 0) {
    return 0;
  }
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) {
    count = multiply_add(count, size, 0);
  }
  return count;
}

std::pair<std::int64_t, std::int64_t> View::span() const {
  if (std::ranges::count(sizes, 0) != 0) {
    return {0, 0};
  }
  std::int64_t low = 0;
  std::int64_t high = 1;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    std::int64_t& end = strides[axis] < 0 ? low : high;
    end = multiply_add(sizes[axis] - 1, strides[axis], end);
  }
  return {low * item, high * item};
}

bool View::may_overlap_itself() const {
  if (elements() == 0) {
    return false;
  }
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    std::int64_t inner_reach = 0;
    for (std::size_t other = 0; other < sizes.size(); ++other) {
      if (other != axis && std::abs(strides[other]) <= std::abs(strides[axis])) {
        inner_reach += (sizes[other] - 1) * std::abs(strides[other]);
      }
    }
    if (sizes[axis] > 1 && std::abs(strides[axis]) <= inner_reach) {
      return true;
    }
  }
  return false;
}

std::vector<std::int64_t> row_major_strides(std::span<const std::int64_t> sizes) {
  std::vector<std::int64_t> strides(sizes.size());
  std::int64_t stride = 1;
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride = multiply_add(stride, std::max<std::int64_t>(sizes[axis], 1), 0);
  }
  return strides;
}

StridedCopy::StridedCopy(const View& to_view, const View& from_view) : to(to_view.data), from(from_view.data) {
  // An element's bytes are the innermost axis, so merging axes and widening the unit need no special cases.
  rank = 1;
  axes[0] = {to_view.item, 1, 1};
  for (std::size_t i = 0; i < to_view.sizes.size(); ++i) {
    if (to_view.sizes[i] == 1) {
      continue;
    }
    if (rank == kMaxAxes) {
      fail(Fault::input, "strided copy: expected fewer than ", kMaxAxes, " axes, got ", to_view.sizes.size());
    }
    axes[rank++] = {to_view.sizes[i], to_view.strides[i] * to_view.item, from_view.strides[i] * to_view.item};
  }
  std::ranges::sort(std::span(axes).subspan(1, rank - 1), {}, [](const Axis& axis) { return std::abs(axis.to); });

  std::size_t last = 0;
  auto alignment = static_cast<std::int64_t>(to_word(to) | to_word(from) | 16U);
  for (const Axis& axis : std::span(axes).subspan(1, rank - 1)) {
    if (axis.to == axes[last].to * axes[last].size && axis.from == axes[last].from * axes[last].size) {
      axes[last].size *= axis.size;
    } else {
      alignment |= axis.to | axis.from;
      axes[++last] = axis;
    }
  }
  rank = last + 1;
  alignment |= axes[0].size;
  unit = alignment & -alignment;
  axes[0] = {axes[0].size / unit, unit, unit};
  if (axes[0].size == 1 && rank > 1) {
    std::shift_left(axes.begin(), axes.end(), 1);
    --rank;
  }
}

std::int64_t StridedCopy::units() const {
  std::int64_t count = 1;
  for (const Axis& axis : std::span(axes).first(rank)) {
    count *= axis.size;
  }
  return count;
}

void copy_on_host(const View& to, const View& from) {
  if (to.elements() != 0) {
    const StridedCopy copy(to, from);
    copy_axes(copy, copy.rank, copy.to, copy.from);
  }
}

} // namespace ingot::device

// The addresses of a load or a store, and whether they form runs.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>

#include "device/cpu/tile/routines/bounds.hpp"

namespace ingot::tile {

/// ORs `bits(i)` over `count` elements, which is a multiple of the lanes.
template <class T, class Bits> T any_bits(size_t count, const Bits& bits) {
  T all = 0;
#pragma omp simd reduction(| : all)
  for (size_t at = 0; at < count / lanes * lanes; ++at) {
    all |= bits(at);
  }
  return all;
}

/// How many elements are active, if those come first; otherwise 0.
inline size_t active_prefix(const uint32_t* mask, size_t count) {
  uint32_t active = 0;
  uint32_t end = 0;
#pragma omp simd reduction(+ : active) reduction(max : end)
  for (uint32_t at = 0; at < count; ++at) {
    active += mask[at] & 1;
    end = std::max(end, (at + 1) & mask[at]);
  }
  return active == end ? active : 0;
}

/// Sets each line's address, or 0 for one that is not `active`. False if one of `size` bytes is out of bounds.
inline bool find_lines(uint64_t* lines, const uint32_t* active, size_t count, const Bounds& bounds, uint64_t size,
                       const auto& address) {
  uint64_t outside = 0;
#pragma omp simd reduction(| : outside)
  for (size_t line = 0; line < count; ++line) {
    const uint64_t on = active[line] != 0 ? ~uint64_t{0} : 0;
    const uint64_t start = address(line);
    lines[line] = start & on;
    outside |= bounds.holds(start, size) ? 0 : on;
  }
  return outside == 0;
}

/// A sum that wraps, as the kernel's own would.
template <class Index> uint64_t shifted(Index index, Index shift) {
  using Unsigned = std::make_unsigned_t<Index>;
  return static_cast<uint64_t>(static_cast<Index>(static_cast<Unsigned>(index) + static_cast<Unsigned>(shift)));
}

template <class Index> struct Addresses {
  Addresses(const Step& step, const Frame& frame)
      : access(step.get<Access>()), index_stride(access.index_stride), scale(access.scale),
        row(step.input<uint64_t>(frame, Access::row)), index(step.input<Index>(frame, Access::index)),
        shift(step.input<Index>(frame, Access::shift)), first_index_(index[0]) {}

  [[nodiscard]] uint64_t operator()(size_t r, size_t c) const {
    return row[r] + shifted(index[r * index_stride + c], shift[r]) * scale;
  }

  /// Of its first element, where all rows share their indices. A loop over these vectorises.
  [[nodiscard]] uint64_t of_row(size_t r) const { return row[r] + shifted(first_index_, shift[r]) * scale; }

  /// Whether a shift may take an index past the end of its type, which would break a run. 64 bits wrap with addresses.
  [[nodiscard]] bool may_wrap() const {
    if (sizeof(Index) == sizeof(uint64_t) || !access.shifts) {
      return false;
    }
    const auto [least, most] = reach();
    const auto [lowest, highest] = range(shift, access.rows);
    return least + lowest < std::numeric_limits<Index>::min() || most + highest > std::numeric_limits<Index>::max();
  }

  /// The least and the greatest index of a row.
  [[nodiscard]] std::pair<int64_t, int64_t> reach() const { return range(index, access.columns); }

  /// What a gather may read of a row: its reach, but at least a vector.
  [[nodiscard]] std::pair<int64_t, int64_t> window() const {
    const auto [least, most] = reach();
    return {least, std::max<int64_t>(most, least + lanes - 1)};
  }

  const Access& access;
  size_t index_stride;
  uint64_t scale;
  const uint64_t* row;
  const Index *index, *shift;

private:
  static std::pair<int64_t, int64_t> range(const Index* values, size_t count) {
    Index least = values[0];
    Index most = least;
#pragma omp simd reduction(min : least) reduction(max : most)
    for (size_t at = 0; at < count; ++at) {
      least = values[at] < least ? values[at] : least;
      most = values[at] > most ? values[at] : most;
    }
    return {least, most};
  }

  Index first_index_;
};

} // namespace ingot::tile

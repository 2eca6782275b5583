#include "device/cpu/tile/routines/lines.hpp"

#include "device/cpu/tile/routines/addresses.hpp"
#include "device/cpu/tile/routines/bounds.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

constexpr uint64_t widest_gap = uint64_t{1} << 32U;

template <class Index, bool may_be_columns> struct LineFinder {
  template <int> static void run(const Step& step, Frame& frame) {
    const Addresses<Index> address(step, frame);
    const Bounds bounds(step, frame, "load");
    const size_t rows = address.access.rows;
    const size_t columns = address.access.columns;
    const size_t item = address.access.item;
    const auto* row_mask = step.input<uint32_t>(frame, Access::row_mask);
    const auto* mask = step.input<uint32_t>(frame, Access::mask);
    auto* out = step.output<uint64_t>(frame);
    // Whatever is out of bounds is left to the load, which reports it.
    const auto found = [&](Lines::Along along, size_t length, const uint32_t* active, size_t count, const auto& start,
                           uint64_t gap = 0) {
      const uint64_t bytes = length * item + (length - 1) / panel_columns * gap;
      const bool inside = find_lines(out + lanes, active, count, bounds, bytes, start);
      *step.output<Lines>(frame) = {inside ? along : Lines::Along::nothing, length, gap};
    };
    *step.output<Lines>(frame) = {};
    if (*step.input<uint32_t>(frame, Access::value) != 0 || address.may_wrap()) {
      return;
    }
    const size_t width = active_prefix(mask, columns);
    const uint64_t gap =
        may_be_columns && width > panel_columns ? address(0, panel_columns) - address(0, 0) - panel_columns * item : 0;
    if (gap <= widest_gap && is_row(address, width, gap)) {
      found(Lines::Along::rows, width, row_mask, rows, [&](size_t row) { return address.of_row(row); }, gap);
    } else if (const size_t height = may_be_columns ? active_prefix(row_mask, rows) : 0;
               is_run(height, item, [&](size_t at) { return address.of_row(at); })) {
      found(Lines::Along::columns, height, mask, columns, [&](size_t column) { return address(0, column); });
    }
  }

private:
  /// Indices that count up are the usual case, and to compare them takes no 64-bit multiplication.
  static bool is_row(const Addresses<Index>& address, size_t width, uint64_t gap) {
    const size_t item = address.access.item;
    if (gap != 0 || address.scale != item) {
      return is_run(width, item, [&](size_t at) { return address(0, at) - at / panel_columns * gap; });
    }
    // If the last has not wrapped, none has.
    if (width == 0 || address(0, width - 1) - address(0, 0) != (width - 1) * item) {
      return false;
    }
    using Unsigned = std::make_unsigned_t<Index>;
    const auto first = static_cast<Unsigned>(address.index[0]);
    Unsigned differs = 0;
#pragma omp simd reduction(| : differs)
    for (size_t at = 0; at < width; ++at) {
      differs |= static_cast<Unsigned>(address.index[at]) ^ (first + static_cast<Unsigned>(at));
    }
    return differs == 0;
  }

  static bool is_run(size_t count, size_t item, const auto& address) {
    const uint64_t first = address(0);
    if (count == 0 || address(count - 1) - first != (count - 1) * item) {
      return false;
    }
    uint64_t differs = 0;
#pragma omp simd reduction(| : differs)
    for (size_t at = 0; at < count; ++at) {
      differs |= address(at) ^ (first + at * item);
    }
    return differs == 0;
  }
};

struct OwnColumns {
  template <int> static void run(const Step& step, Frame& frame) {
    const Dot dot = step.get<Dot>();
    const auto first = reinterpret_cast<uint64_t>(step.input<float>(frame, 0));
    auto* out = step.output<uint64_t>(frame);
    for (size_t column = 0; column < dot.columns; ++column) {
      out[lanes + column] = first + column * dot.depth * sizeof(float);
    }
    *step.output<Lines>(frame) = {Lines::Along::columns, dot.depth};
  }
};

template <class Index> Routine finder(bool may_be_columns) {
  return may_be_columns ? vectorised<LineFinder<Index, true>>() : vectorised<LineFinder<Index, false>>();
}

} // namespace

Routine own_columns_routine() { return vectorised<OwnColumns>(); }

Routine lines_routine(bool wide_index, bool may_be_columns) {
  return wide_index ? finder<int64_t>(may_be_columns) : finder<int32_t>(may_be_columns);
}

} // namespace ingot::tile

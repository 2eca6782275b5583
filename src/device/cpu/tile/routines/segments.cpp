#include <cstring>
#include <type_traits>

#include "device/cpu/tile/routines/addresses.hpp"
#include "device/cpu/tile/routines/lines.hpp"
#include "device/cpu/tile/routines/transfer.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

using Kind = Segment::Kind;

bool all_active(const uint32_t* mask, size_t count) {
  return any_bits<uint32_t>(count, [=](size_t at) { return ~mask[at]; }) == 0;
}

template <class Index, int bytes> class Segmenter {
public:
  static void run(const Step& step, Frame& frame) {
    const auto& access = step.get<Access>();
    if (access.has_lines && step.input<Lines>(frame, Access::lines)->along != Lines::Along::nothing) {
      return;
    }
    Transfer transfer{step, frame, access, {step, frame, access.stores ? "store" : "load"}};
    Batch batch;
    Segmenter(transfer, batch).all();
  }

private:
  using Unsigned = std::make_unsigned_t<Index>;
  using Batch = std::array<Segment, 32>;
  static constexpr size_t most_starts = 256;

  Segmenter(Transfer& transfer, Batch& batch)
      : transfer_(transfer), batch_(batch), rows_(transfer.access.rows), columns_(transfer.access.columns),
        index_stride_(transfer.access.index_stride), mask_stride_(transfer.access.mask_stride),
        item_(transfer.access.item), scale_(transfer.access.scale), unit_(scale_ == 1 ? item_ : 1),
        address_(transfer.step, transfer.frame), row_(address_.row), index_(address_.index),
        row_mask_(transfer.step.input<uint32_t>(transfer.frame, Access::row_mask)),
        mask_(transfer.step.input<uint32_t>(transfer.frame, Access::mask)) {}

  void all() {
    if (columns_ < lanes || address_.may_wrap()) {
      for (size_t row = 0; row < rows_; ++row) {
        add(row_mask_[row] != 0 ? Kind::scattered : Kind::masked, row_[row], row * columns_, columns_);
      }
    } else if (const bool unmasked = all_active(mask_, mask_stride_ == 0 ? columns_ : rows_ * columns_);
               !by_columns(unmasked)) {
      by_batches(unmasked);
    }
    flush();
  }

  /// Rows that share their indices are checked many at a time. The commonest are runs, with no mask but the row's.
  void by_batches(bool unmasked) {
    const bool shared = index_stride_ == 0 && rows_ >= lanes;
    const bool whole = shared && advances(index_, columns_, unit_);
    if (whole && unmasked) {
      in_batches(Kind::rows, 0, columns_, most_starts, unmasked);
    } else if (shared && !whole && sizeof(Index) == 4 && !transfer_.access.stores) {
      // Rows at the edges of an image reach outside it, and should take few others with them.
      const auto [least, most] = address_.window();
      in_batches(Kind::gathered, least - index_[0], most - least + 1, most_starts / 4, unmasked);
    } else {
      by_rows(unmasked, 0, rows_);
    }
  }

  /// Each row may touch `length` elements, from `offset` after its first.
  void in_batches(Kind kind, int64_t offset, size_t length, size_t count, bool unmasked) {
    const Addresses<Index> address = address_;
    const Bounds bounds = transfer_.bounds;
    const uint64_t distance = offset * item_;
    std::array<uint64_t, most_starts> starts;
    count = std::min(rows_, count);
    for (size_t first = 0; first < rows_; first += count) {
      if (find_lines(starts.data(), row_mask_ + first, count, bounds, length * item_,
                     [&](size_t row) { return address.of_row(first + row) + distance; })) {
        transfer_.starts = std::span(starts).first(count);
        add(kind, 0, first * columns_, columns_);
      } else {
        by_rows(unmasked, first, first + count);
      }
      flush();
    }
  }

  void by_rows(bool unmasked, size_t first, size_t end) {
    bool whole = false;
    size_t active = columns_;
    for (size_t row = first; row < end; ++row) {
      if (row == first || index_stride_ != 0) {
        whole = advances(index_ + row * index_stride_, columns_, unit_);
      }
      if (!unmasked && (mask_stride_ != 0 ? whole : row == first)) {
        active = active_prefix(mask_ + row * mask_stride_, columns_);
      }
      const uint64_t start = address_(row, 0);
      if (row_mask_[row] == 0) {
        add(Kind::masked, 0, row * columns_, columns_);
      } else if (whole && active > 0 && transfer_.bounds.holds(start, active * item_)) {
        ragged_run(row, start, active);
      } else {
        by_groups(row);
      }
    }
  }

  void ragged_run(size_t row, uint64_t start, size_t active) {
    size_t done = active / lanes * lanes;
    fetch_start(start, active * item_);
    add(Kind::run, start, row * columns_, done);
    if (done < active) {
      add(Kind::scattered, row_[row], row * columns_ + done, lanes);
      done += lanes;
    }
    if (done < columns_) {
      add(Kind::masked, 0, row * columns_ + done, columns_ - done);
    }
  }

  /// Finds what a mask, a remainder or a quotient of the index leaves of the runs.
  void by_groups(size_t row) {
    const Bounds bounds = transfer_.bounds;
    const uint32_t* mask = mask_ + row * mask_stride_;
    const Index* index = index_ + row * index_stride_;
    const uint64_t base = row_[row];
    const Index shift = address_.shift[row];
    const uint64_t scale = scale_;
    const uint64_t item = item_;
    const Unsigned unit = unit_;
    const auto moves_by = [&](Unsigned step) {
      const auto first = static_cast<Unsigned>(index[0]);
      return index[lanes - 1] >= index[0] &&
             no_lane<Unsigned>([&](uint32_t lane) { return static_cast<Unsigned>(index[lane]) - lane * step - first; });
    };
    for (size_t at = row * columns_, end = at + columns_; at < end; at += lanes, mask += lanes, index += lanes) {
      const uint64_t start = base + shifted(index[0], shift) * scale;
      const bool active = no_lane<uint32_t>([&](uint32_t lane) { return ~mask[lane]; });
      if (active && moves_by(unit) && bounds.holds(start, lanes * item)) {
        add(Kind::run, start, at, lanes);
      } else if (active && moves_by(0) && bounds.holds(start, item)) {
        add(Kind::repeated, start, at, lanes);
      } else if (no_lane<uint32_t>([&](uint32_t lane) { return mask[lane]; })) {
        add(Kind::masked, 0, at, lanes);
      } else {
        add(Kind::scattered, base, at, lanes);
      }
    }
  }

  /// Whether `bits(lane)` is 0 for all of a group.
  template <class T> static bool no_lane(const auto& bits) {
    std::array<T, lanes> all;
#pragma omp simd
    for (uint32_t lane = 0; lane < lanes; ++lane) {
      all[lane] = bits(lane);
    }
    VectorOf<uint32_t, bytes> any{};
    for (size_t at = 0; at < lanes; at += bytes / sizeof(T)) {
      VectorOf<uint32_t, bytes> part;
      std::memcpy(&part, &all[at], bytes);
      any |= part;
    }
    return nonzero_lanes(any) == 0;
  }

  /// Takes a tile whose columns are the runs, as a transposed matrix's are, if it is one. Row by row, each element
  /// would come from another cache line, and with a stride that is a power of two those lines evict each other.
  bool by_columns(bool unmasked) {
    // A load may have whole columns masked. Those read another column, and are then overwritten.
    if (rows_ < lanes || (!unmasked && (mask_stride_ != 0 || transfer_.access.stores)) ||
        address_(1, 0) - address_(0, 0) != item_ || !all_active(row_mask_, rows_)) {
      return false;
    }
    for (size_t row = 0; row < rows_; ++row) {
      if (address_(row, 0) != address_(0, 0) + row * item_ || (index_stride_ != 0 && !is_first_row_shifted(row))) {
        return false;
      }
    }
    size_t stand_in = columns_;
    for (size_t column = 0; column < columns_; ++column) {
      if (mask_[column] != 0) {
        if (!transfer_.bounds.holds(address_(0, column), rows_ * item_)) {
          return false;
        }
        stand_in = column;
      }
    }
    if (stand_in == columns_) {
      return false;
    }
    for (size_t column = 0; column < columns_; ++column) {
      const uint64_t start = address_(0, mask_[column] != 0 ? column : stand_in);
      fetch_start(start, rows_ * item_);
      add(Kind::column, start, column, rows_);
    }
    flush();
    for (size_t column = 0; column < columns_; ++column) {
      if (mask_[column] == 0) {
        add(Kind::masked_column, 0, column, rows_);
      }
    }
    return true;
  }

  /// Negative indices don't count, since they may have wrapped.
  [[nodiscard]] bool is_first_row_shifted(size_t row) const {
    const auto* top = reinterpret_cast<const Unsigned*>(index_);
    const Unsigned* here = top + row * index_stride_;
    const Unsigned shift = here[0] - top[0];
    return any_bits<Unsigned>(columns_, [=](size_t at) {
             return (here[at] ^ (top[at] + shift)) | ((here[at] | top[at]) >> (8 * sizeof(Index) - 1));
           }) == 0;
  }

  /// Whether each index is `step` above the one before, without wrapping.
  static bool advances(const Index* index, size_t count, Unsigned step) {
    const auto first = static_cast<Unsigned>(index[0]);
    if (index[count - 1] < index[0] || static_cast<Unsigned>(index[count - 1]) - first != (count - 1) * step) {
      return false;
    }
    Unsigned differs = 0;
    Unsigned expected = first;
#pragma omp simd reduction(| : differs) linear(expected : step)
    for (size_t at = 0; at < count / lanes * lanes; ++at) {
      differs |= static_cast<Unsigned>(index[at]) ^ expected;
      expected += step;
    }
    return differs == 0;
  }

  void add(Kind kind, uint64_t start, size_t at, size_t count) {
    if (size_ == batch_.size()) {
      flush();
    }
    batch_[size_++] = {start, static_cast<uint32_t>(at), static_cast<uint32_t>(count), kind};
  }

  void flush() {
    if (size_ > 0) {
      transfer_.access.move(transfer_, std::span(batch_).first(std::exchange(size_, 0)));
    }
  }

  Transfer& transfer_;
  Batch& batch_;
  size_t size_ = 0;
  size_t rows_, columns_, index_stride_, mask_stride_;
  uint64_t item_, scale_;
  Unsigned unit_; ///< what an index gains from one element of a run to the next
  Addresses<Index> address_;
  const uint64_t* row_;
  const Index* index_;
  const uint32_t *row_mask_, *mask_;
};

template <class Index> struct Segmenting {
  template <int bytes> static void run(const Step& step, Frame& frame) { Segmenter<Index, bytes>::run(step, frame); }
};

} // namespace

Routine segmenting_routine(bool wide_index) {
  return wide_index ? vectorised<Segmenting<int64_t>>() : vectorised<Segmenting<int32_t>>();
}

} // namespace ingot::tile

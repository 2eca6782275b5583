// Loads and stores. Addresses are arbitrary, but most form runs, which take one bounds check and a vector copy each.
#include <cstring>
#include <limits>
#include <type_traits>

#include "device/cpu/tile/routines/bounds.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

/// Moves `Item`s between memory and a register, in the direction that `stores` says.
template <class Item, class Index, bool stores> class Transfer {
public:
  template <int> static void run(const Step& step, Frame& frame) { Transfer(step, frame).all(); }

private:
  using Lane = std::conditional_t<sizeof(Item) == 8, uint64_t, uint32_t>;
  using Data = std::conditional_t<stores, const Lane, Lane>;
  using Unsigned = std::make_unsigned_t<Index>;

  Transfer(const Step& step, const Frame& frame) : Transfer(step, frame, step.get<Access>()) {}

  Transfer(const Step& step, const Frame& frame, const Access& access)
      : bounds_(step, frame, stores ? "store" : "load"), rows_(access.rows), columns_(access.columns),
        index_stride_(access.index_stride), mask_stride_(access.mask_stride), scale_(access.scale),
        unit_(access.scale == 1 ? sizeof(Item) : 1), row_(step.input<uint64_t>(frame, Access::row)),
        index_(step.input<Index>(frame, Access::index)), row_mask_(step.input<uint32_t>(frame, Access::row_mask)),
        mask_(step.input<uint32_t>(frame, Access::mask)), other_(*step.input<Lane>(frame, Access::value)) {
    if constexpr (stores) {
      data_ = step.input<Lane>(frame, Access::value);
    } else {
      data_ = step.output<Lane>(frame);
    }
  }

  void all() {
    if (columns_ < lanes / 2) {
      for (size_t row = 0; row < rows_; ++row) {
        scattered(row);
      }
      if constexpr (!stores) {
        if (rows_ * columns_ == 1) {
          std::fill_n(data_, lanes, Lane{data_[0]});
        }
      }
      return;
    }
    const bool unmasked = count_active(mask_, mask_stride_ == 0 ? columns_ : rows_ * columns_) ==
                          (mask_stride_ == 0 ? columns_ : rows_ * columns_);
    if (unmasked && by_columns()) {
      return;
    }
    Run run;
    for (size_t row = 0; row < rows_; ++row) {
      if (row == 0 || index_stride_ != 0 || (mask_stride_ != 0 && !unmasked)) {
        run = find_run(row, unmasked);
      }
      const uint64_t start = address(row, run.first);
      if (row_mask_[row] == 0 || run.count == 0) {
        fill(row, 0, columns_);
      } else if (run.found && bounds_.holds(start, run.count * sizeof(Item))) {
        fill(row, 0, run.first);
        consecutive(data_ + row * columns_ + run.first, start, run.count);
        fill(row, run.first + run.count, columns_);
      } else {
        scattered(row);
      }
    }
  }

  /// The active elements of a row, and whether they are neighbours both in the tile and in memory.
  struct Run {
    size_t first = 0, count = 0;
    bool found = false;
  };

  static size_t count_active(const uint32_t* mask, size_t size) {
    uint32_t count = 0;
    for (size_t at = 0; at < size; ++at) {
      count -= mask[at];
    }
    return count;
  }

  [[nodiscard]] Run find_run(size_t row, bool unmasked) const {
    const uint32_t* mask = mask_ + row * mask_stride_;
    Run run{0, unmasked ? columns_ : count_active(mask, columns_), false};
    if (run.count == 0) {
      return run;
    }
    while (mask[run.first] == 0) {
      ++run.first;
    }
    const Index* index = index_ + row * index_stride_ + run.first;
    const bool wraps = index[0] > std::numeric_limits<Index>::max() - static_cast<Index>(run.count * unit_);
    if (wraps || (!unmasked && count_active(mask + run.first, run.count) != run.count)) {
      return run;
    }
    Unsigned differs = 0;
    auto expected = static_cast<Unsigned>(index[0]);
    for (size_t at = 0; at < run.count; ++at, expected += unit_) {
      differs |= static_cast<Unsigned>(index[at]) ^ expected;
    }
    run.found = differs == 0;
    return run;
  }

  [[nodiscard]] uint64_t address(size_t row, size_t column) const {
    return row_[row] + static_cast<uint64_t>(index_[row * index_stride_ + column]) * scale_;
  }

  static void move(Data& lane, std::byte* memory) {
    if constexpr (stores) {
      const auto item = static_cast<Item>(lane);
      std::memcpy(memory, &item, sizeof(Item));
    } else {
      Item item;
      std::memcpy(&item, memory, sizeof(Item));
      lane = item;
    }
  }

  static void consecutive(Data* data, uint64_t start, size_t count) {
    auto* memory = Bounds::pointer<std::byte>(start);
    size_t at = 0;
    for (; at + lanes <= count; at += lanes) {
#pragma omp simd
      for (size_t lane = 0; lane < lanes; ++lane) {
        move(data[at + lane], memory + (at + lane) * sizeof(Item));
      }
    }
    for (size_t lane = 0; lane < count % lanes; ++lane) {
      move(data[at + lane], memory + (at + lane) * sizeof(Item));
    }
  }

  void fill(size_t row, size_t from, size_t to) const {
    if constexpr (!stores) {
      std::fill(data_ + row * columns_ + from, data_ + row * columns_ + to, other_);
    }
  }

  void scattered(size_t row) {
    const uint32_t* mask = mask_ + row * mask_stride_;
    const Index* index = index_ + row * index_stride_;
    const uint32_t active = row_mask_[row];
    const uint64_t start = row_[row];
    Data* data = data_ + row * columns_;
    for (size_t column = 0; column < columns_; ++column) {
      if ((mask[column] & active) != 0) {
        const uint64_t at = start + static_cast<uint64_t>(index[column]) * scale_;
        bounds_.check(at);
        move(data[column], Bounds::pointer<std::byte>(at));
      } else if constexpr (!stores) {
        data[column] = other_;
      }
    }
  }

  /// Moves a tile whose columns are the runs, as a transposed matrix's are, if it is one. Row by row, each element
  /// would come from another cache line, and with a stride that is a power of two those lines evict each other.
  bool by_columns() {
    if (rows_ < lanes || address(1, 0) - address(0, 0) != sizeof(Item) || count_active(row_mask_, rows_) != rows_) {
      return false;
    }
    uint64_t differs = 0;
    Unsigned uneven = 0;
    for (size_t row = 0; row < rows_; ++row) {
      differs |= address(row, 0) ^ (address(0, 0) + row * sizeof(Item));
      const Index* index = index_ + row * index_stride_;
      const Unsigned down = static_cast<Unsigned>(index[0]) - static_cast<Unsigned>(index_[0]);
      for (size_t column = 0; index_stride_ != 0 && column < columns_; ++column) {
        // An index that changes sign may have wrapped.
        const auto top = static_cast<Unsigned>(index_[column]);
        const auto here = static_cast<Unsigned>(index[column]);
        uneven |= (here ^ (top + down)) | ((here | top) >> (8 * sizeof(Index) - 1));
      }
    }
    for (size_t column = 0; column < columns_; ++column) {
      differs |= bounds_.holds(address(0, column), rows_ * sizeof(Item)) ? 0 : 1;
    }
    if (differs != 0 || uneven != 0) {
      return false;
    }
    for (size_t column = 0; column < columns_; column += side) {
      for (size_t row = 0; row < rows_; row += side) {
        square(row, column);
      }
    }
    return true;
  }

  static constexpr size_t side = 4;

  void square(size_t row, size_t column) const {
    using Lanes [[gnu::vector_size(side * sizeof(Lane))]] = Lane;
    using Items [[gnu::vector_size(side * sizeof(Item))]] = Item;
    const auto memory = [&](size_t k) {
      return Bounds::pointer<std::byte>(address(0, column + k) + row * sizeof(Item));
    };
    const auto tile = [&](size_t k) { return data_ + (row + k) * columns_ + column; };
    Lanes lines[side]; // NOLINT(*-avoid-c-arrays): a template argument would lose the vector attribute
#pragma GCC unroll 4
    for (size_t k = 0; k < side; ++k) {
      if constexpr (stores) {
        std::memcpy(&lines[k], tile(k), sizeof(Lanes));
      } else {
        Items items;
        std::memcpy(&items, memory(k), sizeof(Items));
        lines[k] = __builtin_convertvector(items, Lanes);
      }
    }
    // Interleaving the first two lines with the last two, twice, transposes them.
#pragma GCC unroll 2
    for (int pass = 0; pass < 2; ++pass) {
      const Lanes a = lines[0];
      const Lanes b = lines[1];
      lines[0] = __builtin_shufflevector(a, lines[2], 0, 4, 1, 5);
      lines[1] = __builtin_shufflevector(a, lines[2], 2, 6, 3, 7);
      lines[2] = __builtin_shufflevector(b, lines[3], 0, 4, 1, 5);
      lines[3] = __builtin_shufflevector(b, lines[3], 2, 6, 3, 7);
    }
#pragma GCC unroll 4
    for (size_t k = 0; k < side; ++k) {
      if constexpr (stores) {
        const Items items = __builtin_convertvector(lines[k], Items);
        std::memcpy(memory(k), &items, sizeof(Items));
      } else {
        std::memcpy(tile(k), &lines[k], sizeof(Lanes));
      }
    }
  }

  Bounds bounds_;
  size_t rows_, columns_, index_stride_, mask_stride_;
  uint64_t scale_;
  Unsigned unit_; ///< what an index gains from one element of a run to the next
  const uint64_t* row_;
  const Index* index_;
  const uint32_t *row_mask_, *mask_;
  Lane other_;
  Data* data_ = nullptr;
};

template <class Item, bool stores> Routine transfer(bool wide_index) {
  return wide_index ? vectorised<Transfer<Item, int64_t, stores>>() : vectorised<Transfer<Item, int32_t, stores>>();
}

template <bool stores> Routine transfer(const Access& access) {
  switch (access.item) {
  case 1:
    return transfer<uint8_t, stores>(access.wide_index);
  case 2:
    return transfer<uint16_t, stores>(access.wide_index);
  case 4:
    return transfer<uint32_t, stores>(access.wide_index);
  default:
    return transfer<uint64_t, stores>(access.wide_index);
  }
}

} // namespace

Routine load_routine(const Access& access) { return transfer<false>(access); }
Routine store_routine(const Access& access) { return transfer<true>(access); }

} // namespace ingot::tile

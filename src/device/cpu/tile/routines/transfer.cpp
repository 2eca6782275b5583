#include "device/cpu/tile/routines/transfer.hpp"

#include <bit>
#include <cstring>
#include <type_traits>

#include "device/cpu/tile/routines/addresses.hpp"
#include "device/cpu/tile/routines/vector.hpp"
#include "device/cpu/tile/routines/windows.hpp"

namespace ingot::tile {
namespace {

using Kind = Segment::Kind;

/// Moves `Item`s between memory and a register, in the direction that `stores` says.
template <class Item, bool stores> class Mover {
public:
  template <int bytes> static void run(Transfer& transfer, std::span<const Segment> segments) {
    Data* const tile = data(transfer);
    if (segments.front().kind == Kind::column) {
      for (size_t first = 0; first < segments.size(); first += side) {
        for (size_t row = 0; row < transfer.access.rows; row += side) {
          square(&segments[first], row, tile + row * transfer.access.columns + segments[first].at,
                 transfer.access.columns);
        }
      }
      return;
    }
    if (segments.front().kind == Kind::rows) {
      whole_rows<bytes>(transfer, tile + segments.front().at);
      return;
    }
    if constexpr (!stores) {
      if (segments.front().kind == Kind::gathered) {
        gathered<bytes>(transfer, segments.front().at);
        return;
      }
    }
    for (const Segment& segment : segments) {
      if (segment.kind == Kind::run) {
        consecutive<bytes>(tile + segment.at, Bounds::pointer<std::byte>(segment.address), segment.count);
      } else if (segment.kind == Kind::scattered) {
        (transfer.access.wide_index ? scattered<int64_t> : scattered<int32_t>)(transfer, segment);
      } else if (segment.kind == Kind::repeated) {
        Data& last = tile[segment.at + segment.count - 1];
        move(last, Bounds::pointer<std::byte>(segment.address));
        fill(tile + segment.at, segment.count, last);
      } else if (segment.kind == Kind::masked_column) {
        for (size_t row = 0; row < segment.count; ++row) {
          fill(tile + segment.at + row * transfer.access.columns, 1, other(transfer));
        }
      } else {
        fill(tile + segment.at, segment.count, other(transfer));
      }
    }
    if (transfer.step.count == 1) {
      fill(tile, lanes, tile[0]);
    }
  }

private:
  using Lane = std::conditional_t<sizeof(Item) == 8, uint64_t, uint32_t>;
  using Data = std::conditional_t<stores, const Lane, Lane>;
  static constexpr size_t side = Segment::column_group;

  static Data* data(const Transfer& transfer) {
    if constexpr (stores) {
      return transfer.step.input<Lane>(transfer.frame, Access::value);
    } else {
      return transfer.step.output<Lane>(transfer.frame);
    }
  }

  static Lane other(const Transfer& transfer) { return *transfer.step.input<Lane>(transfer.frame, Access::value); }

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

  static void fill([[maybe_unused]] Data* tile, [[maybe_unused]] size_t count, [[maybe_unused]] Lane value) {
    if constexpr (!stores) {
      std::fill_n(tile, count, value);
    }
  }

  template <int bytes> static void consecutive(Data* tile, std::byte* memory, size_t count) {
    if constexpr (!stores && sizeof(Item) < sizeof(Lane)) {
      for (size_t at = 0; at < count; at += bytes / sizeof(Lane)) {
        VectorOf<uint32_t, bytes> words;
        widen<Item>(words, memory + at * sizeof(Item));
        std::memcpy(tile + at, &words, bytes);
      }
      return;
    }
    for (size_t at = 0; at < count; at += lanes) {
#pragma omp simd
      for (size_t lane = 0; lane < lanes; ++lane) {
        move(tile[at + lane], memory + (at + lane) * sizeof(Item));
      }
    }
  }

  template <int bytes> static void whole_rows(const Transfer& transfer, Data* tile) {
    constexpr size_t lookahead = 24;
    const std::span starts = transfer.starts;
    const size_t columns = transfer.access.columns;
    // A loop is likely to go on along a short row.
    const size_t fetched = std::max(columns * sizeof(Item), stores ? 0 : 3 * cache_line);
    for (size_t row = 0, ahead = 0; row < starts.size(); ++row, tile += columns) {
      for (; ahead < std::min(row + lookahead, starts.size()); ++ahead) {
        fetch_start(starts[ahead], starts[ahead] != 0 ? fetched : 0);
      }
      if (starts[row] != 0) {
        consecutive<bytes>(tile, Bounds::pointer<std::byte>(starts[row]), columns);
      } else {
        fill(tile, columns, other(transfer));
      }
    }
  }

  /// Goes down the rows, from element `first` of the tile, for each vector of columns.
  template <int bytes> static void gathered(const Transfer& transfer, size_t first) {
    constexpr size_t length = Windows<bytes>::length;
    const Addresses<int32_t> address(transfer.step, transfer.frame);
    const auto window = address.window();
    const size_t columns = transfer.access.columns;
    const size_t mask_stride = transfer.access.mask_stride;
    const std::span starts = transfer.starts;
    const Lane otherwise = other(transfer);
    for (const uint64_t start : starts) {
      start != 0 ? fetch(start) : void();
    }
    for (size_t column = 0; column < columns; column += length) {
      const int32_t* const index = address.index + column;
      const auto each_row = [&](const auto& gather) {
        const auto* mask =
            transfer.step.input<int32_t>(transfer.frame, Access::mask) + (mask_stride != 0 ? first : 0) + column;
        Lane* to = data(transfer) + first + column;
        for (const uint64_t start : starts) {
          std::array<Lane, length> found;
          start != 0 ? gather(found, start - window.first * sizeof(Item)) : found.fill(otherwise);
#pragma omp simd
          for (size_t lane = 0; lane < length; ++lane) {
            const Lane value = found[lane];
            to[lane] = mask[lane] != 0 ? value : otherwise;
          }
          mask += mask_stride;
          to += columns;
        }
      };
      if constexpr (sizeof(Item) == sizeof(uint32_t) && bytes > 16) {
        if (const Windows<bytes> windows(index, window.first, window.second); windows.found()) {
          each_row([&](auto& found, uint64_t origin) { windows.gather(found, origin); });
          continue;
        }
      }
      each_row([&](auto& found, uint64_t origin) {
        for (size_t lane = 0; lane < length; ++lane) {
          move(found[lane], Bounds::pointer<std::byte>(origin + static_cast<uint64_t>(index[lane]) * sizeof(Item)));
        }
      });
    }
  }

  template <class Index> [[gnu::noinline]] static void scattered(const Transfer& transfer, const Segment segment) {
    const Access& access = transfer.access;
    const auto in_row = [&](uint32_t stride) { return stride != 0 ? segment.at : segment.at & (access.columns - 1); };
    const auto* mask = transfer.step.input<uint32_t>(transfer.frame, Access::mask) + in_row(access.mask_stride);
    const auto* index = transfer.step.input<Index>(transfer.frame, Access::index) + in_row(access.index_stride);
    const Index shift =
        transfer.step.input<Index>(transfer.frame, Access::shift)[segment.at >> std::countr_zero(access.columns)];
    Data* const tile = data(transfer) + segment.at;
    const uint64_t scale = access.scale;
    const Lane otherwise = other(transfer);
    Bounds bounds = transfer.bounds;
    for (size_t at = 0; at < segment.count; ++at) {
      if (mask[at] != 0) {
        const uint64_t address = segment.address + shifted(index[at], shift) * scale;
        bounds.check(address, sizeof(Item));
        move(tile[at], Bounds::pointer<std::byte>(address));
      } else {
        fill(tile + at, 1, otherwise);
      }
    }
  }

  /// Moves a square whose columns are runs, from `row` on.
  static void square(const Segment* columns, size_t row, Data* tile, size_t stride) {
    using Lanes [[gnu::vector_size(side * sizeof(Lane))]] = Lane;
    using Items [[gnu::vector_size(side * sizeof(Item))]] = Item;
    const auto memory = [&](size_t k) { return Bounds::pointer<std::byte>(columns[k].address + row * sizeof(Item)); };
    // A template argument would lose the vector attribute, hence the plain arrays.
    Lanes lines[4][side];
#pragma GCC unroll 8
    for (size_t k = 0; k < side; ++k) {
      Lanes line;
      if constexpr (stores) {
        std::memcpy(&line, tile + k * stride, sizeof(Lanes));
      } else {
        Items items;
        std::memcpy(&items, memory(k), sizeof(Items));
        line = __builtin_convertvector(items, Lanes);
      }
      lines[0][k] = line;
    }
    // Interleaving the first four lines with the last four, three times over, transposes them.
#pragma GCC unroll 12
    for (size_t i = 0; i < 12; ++i) {
      const size_t pass = i / 4;
      const size_t k = i % 4;
      lines[pass + 1][2 * k] = __builtin_shufflevector(lines[pass][k], lines[pass][k + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      lines[pass + 1][2 * k + 1] =
          __builtin_shufflevector(lines[pass][k], lines[pass][k + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (size_t k = 0; k < side; ++k) {
      const Lanes line = lines[3][k];
      if constexpr (stores) {
        const Items items = __builtin_convertvector(line, Items);
        std::memcpy(memory(k), &items, sizeof(Items));
      } else {
        std::memcpy(tile + k * stride, &line, sizeof(Lanes));
      }
    }
  }
};

template <bool stores> Routine prepare(Access& access) {
  using Move = decltype(access.move);
  const std::array movers{vectorised<Mover<uint8_t, stores>, Move>(), vectorised<Mover<uint16_t, stores>, Move>(),
                          vectorised<Mover<uint32_t, stores>, Move>(), vectorised<Mover<uint64_t, stores>, Move>()};
  access.stores = stores;
  access.move = movers[std::countr_zero(access.item)];
  return segmenting_routine(access.wide_index);
}

} // namespace

Routine load_routine(Access& access) { return prepare<false>(access); }
Routine store_routine(Access& access) { return prepare<true>(access); }

} // namespace ingot::tile

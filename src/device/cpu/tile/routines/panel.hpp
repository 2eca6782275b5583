// A part of a product's right operand, packed as float32 rows that fit the first cache.
#pragma once

#include <bit>
#include <cstring>

#include "device/cpu/tile/routines/floats.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {

template <int bytes> class Panel : Floats<bytes> {
  using Along = Lines::Along;
  using Floats<bytes>::element, Floats<bytes>::length, Floats<bytes>::past, Floats<bytes>::read;
  using Vector = typename Floats<bytes>::Vector;

public:
  static constexpr size_t vectors = bytes == 64 ? 4 : 2;
  static constexpr size_t width = vectors * length;
  static constexpr size_t deepest = 128;
  template <class Item> static constexpr std::array<Item, deepest> zeros{};

  /// `loaded` is the operand's register, which counts only if it has no lines.
  Panel(const Panels& dot, const Lines& lines, const float* loaded)
      : dot_(dot), lines_(lines), loaded_(loaded), depth_(lines.along == Along::columns ? lines.length : dot.depth) {
    while (lines.along == Along::rows && depth_ > 0 && lines.at<void>(depth_ - 1) == nullptr) {
      --depth_;
    }
  }

  /// The operand is masked from here on.
  [[nodiscard]] size_t operand_depth() const { return depth_; }
  [[nodiscard]] const float* row(size_t k) const { return rows_ + k * width; }

  /// Takes `depth` rows from `start` on, all or none of which are below operand_depth(). Gives the cache lines of the
  /// panel that follows, to fetch meanwhile.
  std::span<const uint64_t> pack(size_t column, size_t start, size_t depth) {
    if (is_in_memory(column, start, depth)) {
      rows_ = reinterpret_cast<const float*>(part_of_row(start, column));
      for (size_t line = 0; line < depth * width * sizeof(float) / cache_line; ++line) {
        ahead_[line] = past(rows_, depth * width) + line * cache_line;
      }
      return std::span(ahead_).first(depth * width * sizeof(float) / cache_line);
    }
    rows_ = floats_.data();
    with_stored(dot_.stored_b, [&]<class Item>(Item) { pack_as<Item, typename Item::Loaded>(column, start, depth); });
    return next_panel(column, start + depth);
  }

private:
  static constexpr size_t most_lines = deepest * sizeof(float) / cache_line;

  /// The address of an element of lines along rows, or 0 in a masked one.
  [[nodiscard]] uint64_t part_of_row(size_t k, size_t column) const {
    const auto* line = lines_.at<std::byte>(k);
    return line == nullptr ? 0
                           : past(line, column * tile::width(dot_.stored_b) / 8 + column / panel_columns * lines_.gap);
  }

  /// Whether the operand already lies as this panel would, as a weight does that was packed at load.
  [[nodiscard]] bool is_in_memory(size_t column, size_t start, size_t depth) const {
    if (lines_.along != Along::rows || dot_.stored_b != Element::f32 || column + width > lines_.length) {
      return false;
    }
    const uint64_t first = past(lines_.at<float>(start), 0);
    uint64_t differs = 0;
#pragma omp simd reduction(| : differs)
    for (size_t k = 0; k < depth; ++k) {
      differs |= past(lines_.at<float>(start + k), 0) ^ (first + k * width * sizeof(float));
    }
    return first != 0 && differs == 0;
  }

  /// The operand has `Item`s in memory, and `Lane`s in a register.
  template <class Item, class Lane> void pack_as(size_t column, size_t start, size_t depth) {
    if (lines_.along == Along::columns) {
      pack_columns<Item>(column, start, depth);
    }
    for (size_t k = 0; k < depth && lines_.along != Along::columns; ++k) {
      if (lines_.along == Along::nothing) {
        pack_row(reinterpret_cast<const Lane*>(loaded_) + (start + k) * dot_.columns + column, width, k);
      } else {
        const auto* part = reinterpret_cast<const Item*>(part_of_row(start + k, column));
        pack_row(part == nullptr || column >= lines_.length ? zeros<Item>.data() : part,
                 std::min(width, lines_.length - std::min(lines_.length, column)), k);
      }
    }
  }

  template <class Item> void pack_row(const Item* from, size_t count, size_t k) {
    for (size_t at = 0; at < width; at += length) {
      Vector part{};
      if (at + length <= count) {
        read(part, from + at);
      }
      std::memcpy(&floats_[k * width + at], &part, bytes);
    }
    for (size_t at = count / length * length; at < count; ++at) {
      floats_[k * width + at] = element(from + at);
    }
  }

  template <class Item> void pack_columns(size_t column, size_t start, size_t depth) {
    std::array<const Item*, width> from{};
    for (size_t line = 0; line < width; ++line) {
      const Item* found = lines_.at<Item>(column + line);
      from[line] = found == nullptr || start >= depth_ ? zeros<Item>.data() : found + start;
    }
    const size_t whole = depth / length * length;
#pragma GCC unroll 1
    for (size_t group = 0; group < width; group += length) {
      for (size_t k = 0; k < whole; k += length) {
        transpose(&from[group], k, &floats_[k * width + group], std::make_index_sequence<length>());
      }
    }
    for (size_t k = whole; k < depth; ++k) {
      for (size_t line = 0; line < width; ++line) {
        floats_[k * width + line] = element(from[line] + k);
      }
    }
  }

  /// Which lane of two vectors goes to a lane of one `half` of their shuffle. The first two passes transpose squares of
  /// 4 by 4 within 128 bits, and the others move those whole. Each is one of the processor's cheapest shuffles.
  static constexpr size_t source(size_t pass, size_t half, size_t lane) {
    if (pass < 2) {
      return lane / 4 * 4 + 2 * half + (pass == 0 ? lane % 4 / 2 : lane % 2) + (lane >> pass) % 2 * length;
    }
    return (lane / 4 * 2 + half) * 4 + lane % 4;
  }

  template <size_t pass, size_t... lane> static void shuffle(Vector (&lines)[length]) {
    if constexpr (size_t{1} << pass < length) {
#pragma GCC unroll 16
      for (size_t line = 0; line < length; ++line) {
        if (const size_t other = line | size_t{1} << pass; other != line) {
          const Vector x = lines[line];
          const Vector y = lines[other];
          lines[line] = __builtin_shufflevector(x, y, source(pass, 0, lane)...);
          lines[other] = __builtin_shufflevector(x, y, source(pass, 1, lane)...);
        }
      }
      shuffle<pass + 1, lane...>(lines);
    }
  }

  template <class Item, size_t... lane>
  static void transpose(const Item* const* from, size_t k, float* to, std::index_sequence<lane...> /*unused*/) {
    // A template argument would lose the vector attribute, hence the plain array.
    Vector lines[length];
#pragma GCC unroll 16
    for (size_t line = 0; line < length; ++line) {
      Vector loaded;
      if constexpr (sizeof(Item) == sizeof(float)) {
        // Otherwise GCC loads it for each of its two uses, and lines a page apart evict each other meanwhile.
        loaded = *reinterpret_cast<const volatile typename Vectors<float, bytes>::Unaligned*>(from[line] + k);
      } else {
        read(loaded, from[line] + k);
      }
      lines[line] = loaded;
    }
    shuffle<0, lane...>(lines);
#pragma GCC unroll 16
    for (size_t line = 0; line < length; ++line) {
      // The first two passes leave the middle rows of each square exchanged.
      const Vector turned = lines[line / 4 * 4 + line % 2 * 2 + line % 4 / 2];
      std::memcpy(to + line * width, &turned, bytes);
    }
  }

  /// After the last panel, the next is a guess at the next product's first.
  std::span<const uint64_t> next_panel(size_t column, size_t end) {
    const size_t item = tile::width(dot_.stored_b) / 8;
    const bool deeper = end < depth_;
    const bool last = !deeper && column + width >= dot_.columns;
    column = deeper ? column : last ? 0 : column + width;
    const size_t start = deeper ? end : 0;
    size_t count = 0;
    uint64_t* const to = ahead_.data();
    const auto want = [&](size_t line, size_t from, size_t elements) {
      const auto* found = lines_.at<std::byte>(line);
      // Always the most that a line can take, which is one vector's work.
#pragma omp simd
      for (size_t at = 0; at < most_lines; ++at) {
        to[count + at] = past(found, from * item) + at * cache_line;
      }
      count += found == nullptr ? 0 : (elements * item + cache_line - 1) / cache_line;
    };
    if (lines_.along == Along::columns) {
      // Whole columns of a matrix are followed by its other columns, and parts of them by their rest.
      const bool whole = past(lines_.at<std::byte>(0), depth_ * item) == past(lines_.at<std::byte>(1), 0);
      for (size_t line = column; line < column + width; ++line) {
        want(line, last ? depth_ * (whole ? dot_.columns : 1) : start, std::min(deepest, depth_ - start));
      }
    } else if (lines_.along == Along::rows && !last) {
      for (size_t k = start; k < std::min(start + deepest, depth_); ++k) {
        want(k, column + column / panel_columns * lines_.gap / item, width);
      }
    }
    return std::span(ahead_).first(count);
  }

  const Panels& dot_;
  const Lines& lines_;
  const float* loaded_;
  size_t depth_;
  const float* rows_ = nullptr;
  std::array<uint64_t, (panel_columns + 1) * most_lines> ahead_;
  alignas(register_alignment) std::array<float, deepest * width> floats_;
};

} // namespace ingot::tile

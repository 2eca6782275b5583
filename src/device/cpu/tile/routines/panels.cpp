// The product of large float32 tiles, whose operands may still be in memory.
//
// The right operand is packed into panels that fit the first cache, and each panel is fetched while the one before it
// is multiplied. The left operand is read in place. Little is spent on what the loads have masked.
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "device/cpu/tile/routines/lines.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

// GCC keeps a vector's size only on a type that is a parameter.
template <int bytes, class Float = float> class PanelProduct {
public:
  PanelProduct(const Step& step, const Frame& frame)
      : dot_(step.get<Panels>()), a_(step.input<float>(frame, 0)), b_(step.input<float>(frame, 1)),
        left_(*step.input<Lines>(frame, 3)), right_(*step.input<Lines>(frame, 4)), out_(step.output<float>(frame)),
        left_depth_(left_.along == Along::rows ? left_.length : dot_.depth),
        right_depth_(right_.along == Along::columns ? right_.length : dot_.depth) {
    for (; right_.along == Along::rows && right_depth_ > 0 && right_.at<void>(right_depth_ - 1) == nullptr;) {
      --right_depth_;
    }
    depth_ = std::max(left_depth_, right_depth_);
  }

  /// A masked row gains nothing, unless the right operand has an infinity or a NaN. Any other row then shows that.
  void run() {
    for (const bool masked : {false, true}) {
      const float* const sample = multiply(masked);
      if (sample != nullptr && std::all_of(sample, sample + dot_.columns, [](float x) { return std::isfinite(x); })) {
        return;
      }
    }
  }

private:
  using Along = Lines::Along;
  using Vector [[gnu::vector_size(bytes)]] = Float;
  static constexpr size_t length = bytes / sizeof(float);
  // A block's sums take three quarters of the registers.
  static constexpr size_t vectors = bytes == 64 ? 4 : 2;
  static constexpr size_t tallest = 6;
  static constexpr size_t width = vectors * length;
  static constexpr size_t panel_depth = 128;
  static constexpr size_t cache_line = 64;
  static constexpr size_t most_lines = panel_depth * sizeof(float) / cache_line;
  // To pack a panel costs about as much as to multiply so many rows without it.
  static constexpr size_t few_rows = 3;
  static constexpr size_t lookahead = 1024;
  template <class Item> static constexpr std::array<Item, panel_depth> zeros{};

  struct Row {
    const float* a;
    float* c;
  };

  /// An integer holds the bits of a bf16.
  static float widened(float x) { return x; }
  static float widened(uint32_t bits) { return std::bit_cast<float>(bits << 16U); }
  static float widened(uint16_t bits) { return widened(uint32_t{bits}); }

  template <class Item> static void read(Vector& to, const Item* from) {
    if constexpr (std::is_same_v<Item, float>) {
      std::memcpy(&to, from, bytes);
    } else {
      using Items [[gnu::vector_size(length * sizeof(Item))]] = Item;
      using Words [[gnu::vector_size(bytes)]] = std::common_type_t<Item, uint32_t>;
      Items items;
      std::memcpy(&items, from, sizeof(Items));
      const Words words = __builtin_convertvector(items, Words) << 16U;
      std::memcpy(&to, &words, bytes);
    }
  }

  /// Memory need not be aligned.
  template <class Item> static float element(const Item* from) {
    Item item;
    std::memcpy(&item, from, sizeof(Item));
    return widened(item);
  }

  /// Takes the rows that are masked, or those that are not. Gives the result of one of them.
  const float* multiply(bool masked) {
    const float* sample = nullptr;
    for (size_t row = 0; row < dot_.rows;) {
      for (count_ = 0; row < dot_.rows && count_ < rows_.size(); ++row) {
        const float* loaded = a_ + row * dot_.depth;
        if (const float* a = left_.along == Along::rows ? left_.at<float>(row) : loaded; (a == nullptr) == masked) {
          rows_[count_++] = {dot_.narrow_a && !masked ? loaded : a, out_ + row * dot_.columns};
          sample = out_ + row * dot_.columns;
        }
      }
      if (!masked && count_ <= few_rows && has_whole_columns()) {
        dot_.narrow_b ? by_columns<uint16_t>() : by_columns<float>();
      } else if (count_ > 0) {
        by_panels();
      }
    }
    return sample;
  }

  [[nodiscard]] bool has_whole_columns() const {
    bool whole = right_.along == Along::columns && left_depth_ == right_depth_;
    for (size_t column = 0; whole && column < dot_.columns; ++column) {
      whole = right_.at<void>(column) != nullptr;
    }
    return whole;
  }

  /// One sum at a time, which reads a matrix of weights from its start to its end.
  template <class Item> void by_columns() {
    for (size_t column = 0; column < dot_.columns; ++column) {
      const Item* b = right_.at<Item>(column);
      for (const Row& row : std::span(rows_).first(count_)) {
        Vector sums{};
        size_t k = 0;
        for (; k + length <= depth_; k += length) {
          Vector x;
          Vector y;
          read(x, row.a + k);
          read(y, b + k);
          fetch(past(b, k + lookahead));
          sums += x * y;
        }
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (size_t lane = 0; lane < length; ++lane) {
          sum += sums[lane];
        }
        for (; k < depth_; ++k) {
          sum += element(row.a + k) * element(b + k);
        }
        row.c[column] += sum;
      }
    }
  }

  void by_panels() {
    const size_t blocks = (count_ + tallest - 1) / tallest;
    for (size_t column = 0; column < dot_.columns; column += width) {
      for (size_t start = 0, depth = 0; start < depth_; start += depth) {
        // No panel crosses the place where one operand ends before the other.
        const size_t shorter = std::min(left_depth_, right_depth_);
        depth = std::min(panel_depth, (start < shorter ? shorter : depth_) - start);
        std::span<const uint64_t> ahead =
            dot_.narrow_b ? pack<uint16_t, uint32_t>(column, start, depth) : pack<float, float>(column, start, depth);
        for (size_t index = 0, row = 0; index < blocks; ++index) {
          const size_t height = (count_ - row) / (blocks - index);
          const size_t share = std::min(ahead.size() / (blocks - index), depth);
          block<tallest>(std::span(rows_).subspan(row, height), column, start, depth, ahead.first(share));
          row += height;
          ahead = ahead.subspan(share);
        }
      }
    }
  }

  /// The right operand has `Item`s in memory, and `Lane`s in a register. Gives what to fetch meanwhile.
  template <class Item, class Lane> std::span<const uint64_t> pack(size_t column, size_t start, size_t depth) {
    if (right_.along == Along::columns) {
      pack_columns<Item>(column, start, depth);
    }
    for (size_t k = 0; k < depth && right_.along != Along::columns; ++k) {
      if (right_.along == Along::nothing) {
        pack_row(reinterpret_cast<const Lane*>(b_) + (start + k) * dot_.columns + column, width, k);
      } else {
        const Item* row = right_.at<Item>(start + k);
        pack_row(row == nullptr || column >= right_.length ? zeros<Item>.data() : row + column,
                 std::min(width, right_.length - std::min(right_.length, column)), k);
      }
    }
    return next_panel<Item>(column, start + depth);
  }

  template <class Item> void pack_row(const Item* from, size_t count, size_t k) {
    for (size_t at = 0; at < width; at += length) {
      Vector part{};
      if (at + length <= count) {
        read(part, from + at);
      }
      std::memcpy(&panel_[k * width + at], &part, bytes);
    }
    for (size_t at = count / length * length; at < count; ++at) {
      panel_[k * width + at] = element(from + at);
    }
  }

  template <class Item> void pack_columns(size_t column, size_t start, size_t depth) {
    for (size_t group = 0; group < width; group += length) {
      std::array<const Item*, length> from{};
      for (size_t line = 0; line < length; ++line) {
        const Item* found = right_.at<Item>(column + group + line);
        from[line] = found == nullptr || start >= right_depth_ ? zeros<Item>.data() : found + start;
      }
      size_t k = 0;
      for (; k + length <= depth; k += length) {
        transpose(from, k, &panel_[k * width + group], std::make_index_sequence<length>());
      }
      for (; k < depth; ++k) {
        for (size_t line = 0; line < length; ++line) {
          panel_[k * width + group + line] = element(from[line] + k);
        }
      }
    }
  }

  /// Interleaving the first half of the lines with the second, once for each bit of their count, transposes them.
  template <class Item, size_t... lane>
  static void transpose(const std::array<const Item*, length>& from, size_t k, float* to,
                        std::index_sequence<lane...> /*unused*/) {
    constexpr size_t passes = std::countr_zero(length);
    constexpr size_t half = length / 2;
    // A template argument would lose the vector attribute, hence the plain array.
    Vector lines[passes + 1][length];
#pragma GCC unroll 16
    for (size_t line = 0; line < length; ++line) {
      Vector loaded;
      read(loaded, from[line] + k);
      lines[0][line] = loaded;
    }
#pragma GCC unroll 32
    for (size_t i = 0; i < passes * half; ++i) {
      const Vector x = lines[i / half][i % half];
      const Vector y = lines[i / half][i % half + half];
      lines[i / half + 1][i % half * 2] = __builtin_shufflevector(x, y, (lane / 2 + lane % 2 * length)...);
      lines[i / half + 1][i % half * 2 + 1] = __builtin_shufflevector(x, y, (half + lane / 2 + lane % 2 * length)...);
    }
#pragma GCC unroll 16
    for (size_t line = 0; line < length; ++line) {
      const Vector turned = lines[passes][line];
      std::memcpy(to + line * width, &turned, bytes);
    }
  }

  /// The cache lines of the panel that follows. After the last, that is a guess at the next product's first.
  template <class Item> std::span<const uint64_t> next_panel(size_t column, size_t end) {
    const bool deeper = end < depth_;
    const bool last = !deeper && column + width >= dot_.columns;
    column = deeper ? column : last ? 0 : column + width;
    const size_t start = deeper ? end : 0;
    size_t count = 0;
    uint64_t* const to = ahead_.data();
    const auto add = [&](const Item* line, size_t from, size_t elements) {
    // Always the most that a line can take, which is one vector's work.
#pragma omp simd
      for (size_t at = 0; at < most_lines; ++at) {
        to[count + at] = past(line, from) + at * cache_line;
      }
      count += line == nullptr ? 0 : (elements * sizeof(Item) + cache_line - 1) / cache_line;
    };
    if (right_.along == Along::columns) {
      // Whole columns of a matrix are followed by its other columns, and parts of them by their rest.
      const bool whole = past(right_.at<Item>(0), depth_) == past(right_.at<Item>(1), 0);
      for (size_t line = column; line < column + width; ++line) {
        add(right_.at<Item>(line), last ? depth_ * (whole ? dot_.columns : 1) : start,
            std::min(panel_depth, depth_ - start));
      }
    } else if (right_.along == Along::rows && !last) {
      for (size_t k = start; k < std::min(start + panel_depth, depth_); ++k) {
        add(right_.at<Item>(k), column, width);
      }
    }
    return std::span(ahead_).first(count);
  }

  /// It may be outside any buffer, so it is only a number.
  template <class Item> static uint64_t past(const Item* line, size_t elements) {
    return reinterpret_cast<uint64_t>(line) + elements * sizeof(Item);
  }
  static void fetch(uint64_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

  template <size_t height>
  void block(std::span<const Row> rows, size_t column, size_t start, size_t depth, std::span<const uint64_t> ahead) {
    if constexpr (height > 1) {
      if (rows.size() < height) {
        block<height - 1>(rows, column, start, depth, ahead);
        return;
      }
    }
    Vector sums[height * vectors];
    const float* a[height];
#pragma GCC unroll 24
    for (size_t i = 0; i < height * vectors; ++i) {
      Vector c;
      std::memcpy(&c, rows[i / vectors].c + column + i % vectors * length, bytes);
      sums[i] = c;
      const float* row = rows[i / vectors].a;
      a[i / vectors] = row == nullptr || start >= left_depth_ ? zeros<float>.data() : row + start;
    }
    for (size_t k = 0; k < depth; ++k) {
      if (k < ahead.size()) {
        fetch(ahead[k]);
      }
#pragma GCC unroll 24
      for (size_t i = 0; i < height * vectors; ++i) {
        Vector b;
        std::memcpy(&b, &panel_[k * width + i % vectors * length], bytes);
        sums[i] += element(a[i / vectors] + k) * b;
      }
    }
#pragma GCC unroll 24
    for (size_t i = 0; i < height * vectors; ++i) {
      const Vector sum = sums[i];
      std::memcpy(rows[i / vectors].c + column + i % vectors * length, &sum, bytes);
    }
  }

  Panels dot_;
  const float *a_, *b_;
  const Lines &left_, &right_;
  float* out_;
  size_t left_depth_, right_depth_, depth_ = 0;
  size_t count_ = 0;
  std::array<Row, 256> rows_;
  std::array<uint64_t, (panel_columns + 1) * most_lines> ahead_;
  alignas(register_alignment) std::array<float, panel_depth * width> panel_;
};

struct ByPanels {
  template <int bytes> static void run(const Step& step, Frame& frame) {
    if (step.in[2].at != step.out) {
      std::memcpy(step.output<float>(frame), step.input<float>(frame, 2), step.count * sizeof(float));
    }
    PanelProduct<bytes>(step, frame).run();
  }
};

} // namespace

Routine panels_routine() { return vectorised<ByPanels>(); }

} // namespace ingot::tile

// The product of large float32 tiles, whose operands may still be in memory.
//
// The right operand is packed into panels, and each is fetched while the one before it is multiplied. The left operand
// is read in place. Little is spent on what the loads have masked, or on zeros such as a ReLU leaves.
#include <cmath>

#include "device/cpu/tile/routines/panel.hpp"

namespace ingot::tile {
namespace {

bool are_finite(const float* sums, size_t count) {
  int others = 0;
#pragma omp simd reduction(| : others)
  for (size_t at = 0; at < count; ++at) {
    others |= std::isfinite(sums[at]) ? 0 : 1;
  }
  return others == 0;
}

template <int bytes> class PanelProduct : Floats<bytes> {
public:
  PanelProduct(const Step& step, Frame& frame)
      : dot_(step.get<Panels>()), a_(step.input<float>(frame, 0)), c_(step.input<float>(frame, 2)),
        left_(*step.input<Lines>(frame, 3)), right_(*step.input<Lines>(frame, 4)), out_(step.output<float>(frame)),
        left_depth_(left_.along == Along::rows ? left_.length : dot_.depth),
        panel_(dot_, right_, step.input<float>(frame, 1)) {
    depth_ = std::max(left_depth_, panel_.operand_depth());
  }

  /// A masked row gains nothing, unless the right operand has an infinity or a NaN. Any other row then shows that.
  void run() {
    for (const bool masked : {false, true}) {
      const float* const sample = multiply(masked);
      if (sample != nullptr && are_finite(sample, dot_.columns)) {
        return;
      }
    }
  }

private:
  using Along = Lines::Along;
  using Floats<bytes>::element, Floats<bytes>::length, Floats<bytes>::past, Floats<bytes>::read;
  using Vector = typename Floats<bytes>::Vector;
  static constexpr size_t vectors = Panel<bytes>::vectors;
  static constexpr size_t deepest = Panel<bytes>::deepest;
  // A block's sums take three quarters of the registers. Fewer rows have more zeros in common.
  static constexpr size_t tallest = 6;
  static constexpr size_t tallest_sparse = bytes == 64 ? 4 : tallest;
  // To pack a panel costs about as much as to multiply so many rows without it.
  static constexpr size_t few_rows = 3;
  static constexpr size_t lookahead = 4096; ///< in bytes, of all streams together

  struct Row {
    const float *a, *c;
    float* out;
  };

  /// A bit for each row of the panel that is to be multiplied.
  using Terms = std::array<uint64_t, deepest / 64>;

  /// Takes the rows that are masked, or those that are not. Gives the result of one of them.
  const float* multiply(bool masked) {
    const float* sample = nullptr;
    for (size_t row = 0; row < dot_.rows;) {
      for (count_ = 0; row < dot_.rows && count_ < rows_.size(); ++row) {
        const float* loaded = a_ + row * dot_.depth;
        const float* a = left_.along == Along::rows ? left_.at<float>(row) : loaded;
        const float* c = c_ + (dot_.repeats_c ? 0 : row * dot_.columns);
        float* out = out_ + row * dot_.columns;
        if ((a == nullptr) == masked) {
          rows_[count_++] = {dot_.stored_a != Element::f32 && !masked ? loaded : a, c, out};
          sample = out;
        } else if (!masked && c != out) {
          std::memcpy(out, c, dot_.columns * sizeof(float));
        }
      }
      if (!masked && count_ <= few_rows && has_whole_columns()) {
        with_stored(dot_.stored_b, [&]<class Item>(Item) { by_columns<Item>(); });
      } else if (count_ > 0) {
        by_panels();
      }
    }
    return sample;
  }

  [[nodiscard]] bool has_whole_columns() const {
    bool whole = right_.along == Along::columns && left_depth_ == panel_.operand_depth();
    for (size_t column = 0; whole && column < dot_.columns; ++column) {
      whole = right_.at<void>(column) != nullptr;
    }
    return whole;
  }

  /// Reads the weights in several stretches side by side, which keeps more of them on their way than one would.
  template <class Item> void by_columns() {
    // Bytes wait for their conversion more than for memory, and then gain from the registers that this spares.
    constexpr size_t usual = sizeof(Item) == 1 ? 4 : 8;
    // More take AVX-512's registers, and a short line does not repay their addresses.
    constexpr size_t most = sizeof(Item) == 4 && bytes == 64 ? 16 : usual;
    depth_ >= deepest ? by_streams<Item, most>() : by_streams<Item, usual>();
  }

  template <class Item, size_t streams> void by_streams() {
    const size_t stretch = dot_.columns / streams;
    for (size_t column = 0; column < stretch; ++column) {
      for (const Row& row : std::span(rows_).first(count_)) {
        sum_columns<Item, streams>(row, column, stretch);
      }
    }
  }

  template <class Item, size_t streams> void sum_columns(const Row& row, size_t first, size_t stretch) {
    constexpr size_t per_line = cache_line / sizeof(Item);
    const size_t whole = depth_ / length * length;
    const Item* b[streams];
    Vector sums[streams] = {};
#pragma GCC unroll 16
    for (size_t i = 0; i < streams; ++i) {
      b[i] = right_.at<Item>(first + i * stretch);
    }
    for (size_t k = 0; k < whole; k += length) {
      Vector x;
      read(x, row.a + k);
      if (k % per_line == 0) {
#pragma GCC unroll 16
        for (const Item* line : b) {
          fetch(past(line, k + lookahead / streams / sizeof(Item)));
        }
      }
#pragma GCC unroll 16
      for (size_t i = 0; i < streams; ++i) {
        Vector y;
        read(y, b[i] + k);
        sums[i] += x * y;
      }
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < streams; ++i) {
      float sum = sum_of_lanes<bytes>(sums[i]);
      for (size_t k = whole; k < depth_; ++k) {
        sum += element(row.a + k) * element(b[i] + k);
      }
      row.out[first + i * stretch] = row.c[first + i * stretch] + sum;
    }
  }

  void by_panels() {
    const size_t shorter = std::min(left_depth_, panel_.operand_depth());
    for (column_ = 0; column_ < dot_.columns; column_ += Panel<bytes>::width) {
      for (start_ = 0; start_ < depth_; start_ = end_) {
        // No panel crosses the place where one operand ends before the other.
        end_ = std::min(start_ + deepest, start_ < shorter ? shorter : depth_);
        by_blocks(panel_.pack(column_, start_, end_ - start_));
      }
    }
  }

  /// The rows of the block after the next are fetched, and the next one's terms found, before a block is multiplied.
  void by_blocks(std::span<const uint64_t> ahead) {
    const size_t depth = end_ - start_;
    const std::span<const Row> rows(rows_.data(), count_);
    bool sparse = count_ >= 2 * tallest && is_sparse(rows.subspan(count_ / 2, tallest_sparse));
    const size_t blocks = (count_ - 1) / (sparse ? tallest_sparse : tallest) + 1;
    const size_t height = count_ / blocks;
    const size_t taller = count_ % blocks;
    const size_t share = std::min(ahead.size() / blocks + 1, depth);
    const Terms all = terms_of({});
    Terms next = all;
    for (size_t index = 0, row = 0; index < blocks; ++index) {
      const Terms terms = next;
      const std::span own = rows.subspan(row, height + (index < taller ? 1 : 0));
      row += own.size();
      for (size_t later = row + height; later < std::min(count_, row + 2 * height + 1); ++later) {
        fetch_left(rows[later]);
      }
      if (sparse && row < count_) {
        next = terms_of(rows.subspan(row, height + (index + 1 < taller ? 1 : 0)));
      }
      const std::span lines = ahead.first(std::min(share, ahead.size()));
      ahead = ahead.subspan(lines.size());
      block<tallest>(own, terms, lines);
      // A zero adds nothing, unless it meets an infinity or a NaN. The first block has every term, and shows those.
      if (index == 0 && sparse && !are_finite(own[0].out + column_, Panel<bytes>::width)) {
        sparse = false;
        next = all;
      }
    }
  }

  [[nodiscard]] const float* left_of(const Row& row) const {
    return row.a == nullptr || start_ >= left_depth_ ? Panel<bytes>::template zeros<float>.data() : row.a + start_;
  }

  void fetch_left(const Row& row) const {
    const float* const a = left_of(row);
#pragma GCC unroll 8
    for (size_t k = 0; k < deepest; k += cache_line / sizeof(float)) {
      if (k < end_ - start_) {
        __builtin_prefetch(a + k);
      }
    }
  }

  [[nodiscard]] bool is_sparse(std::span<const Row> rows) const {
    size_t count = 0;
    for (const uint64_t word : terms_of(rows)) {
      count += std::popcount(word);
    }
    return 8 * count <= 7 * (end_ - start_);
  }

  /// Leaves out those at which each of the rows has +0, but none after the last whole 64, and none for no rows.
  [[nodiscard]] Terms terms_of(std::span<const Row> rows) const {
    Terms terms{};
    for (size_t word = 0; 64 * word < end_ - start_; ++word) {
      const size_t count = end_ - start_ - 64 * word;
      if (count < 64 || rows.empty()) {
        terms[word] = ~uint64_t{0} >> (64 - std::min<size_t>(count, 64));
        continue;
      }
      VectorOf<uint32_t, bytes> any[64 / length] = {};
      for (const Row& row : rows) {
        const float* a = left_of(row) + 64 * word;
#pragma GCC unroll 16
        for (size_t part = 0; part < 64 / length; ++part) {
          VectorOf<uint32_t, bytes> bits;
          std::memcpy(&bits, a + part * length, bytes);
          any[part] |= bits;
        }
      }
#pragma GCC unroll 16
      for (size_t part = 0; part < 64 / length; ++part) {
        terms[word] |= uint64_t{nonzero_lanes(any[part])} << (part * length);
      }
    }
    return terms;
  }

  template <size_t height> void block(std::span<const Row> rows, const Terms& terms, std::span<const uint64_t> ahead) {
    if constexpr (height > 1) {
      if (rows.size() < height) {
        block<height - 1>(rows, terms, ahead);
        return;
      }
    }
    Vector sums[height * vectors];
    const float* a[height];
#pragma GCC unroll 24
    for (size_t i = 0; i < height * vectors; ++i) {
      const Row& row = rows[i / vectors];
      Vector c;
      std::memcpy(&c, (start_ == 0 ? row.c : row.out) + column_ + i % vectors * length, bytes);
      sums[i] = c;
      a[i / vectors] = left_of(row);
    }
    auto line = ahead.begin();
    for (size_t word = 0; word < terms.size(); ++word) {
      for (uint64_t left = terms[word]; left != 0; left &= left - 1) {
        const size_t k = 64 * word + std::countr_zero(left);
        if (line != ahead.end()) {
          fetch(*line++);
        }
#pragma GCC unroll 24
        for (size_t i = 0; i < height * vectors; ++i) {
          Vector b;
          std::memcpy(&b, panel_.row(k) + i % vectors * length, bytes);
          sums[i] += element(a[i / vectors] + k) * b;
        }
      }
    }
    std::for_each(line, ahead.end(), fetch);
#pragma GCC unroll 24
    for (size_t i = 0; i < height * vectors; ++i) {
      const Vector sum = sums[i];
      std::memcpy(rows[i / vectors].out + column_ + i % vectors * length, &sum, bytes);
    }
  }

  Panels dot_;
  const float *a_, *c_;
  const Lines &left_, &right_;
  float* out_;
  size_t left_depth_, depth_ = 0;
  size_t column_ = 0, start_ = 0, end_ = 0; ///< of the panel
  size_t count_ = 0;
  std::array<Row, 256> rows_;
  Panel<bytes> panel_;
};

struct ByPanels {
  template <int bytes> static void run(const Step& step, Frame& frame) { PanelProduct<bytes>(step, frame).run(); }
};

} // namespace

Routine panels_routine() { return vectorised<ByPanels>(); }

} // namespace ingot::tile

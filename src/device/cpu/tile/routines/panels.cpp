// The product of large float32 tiles, whose operands may still be in memory.
//
// The right operand is packed into panels that fit the first cache, and each panel is fetched while the one before it
// is multiplied. The left operand is read in place. Nothing is spent on what the loads have masked.
#include <bit>
#include <cstring>

#include "device/cpu/tile/routines/lines.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

// GCC keeps a vector's size only on a type that is a parameter.
template <int bytes, class Float = float> class PanelProduct {
public:
  PanelProduct(const Step& step, const Frame& frame)
      : dot_(step.get<Dot>()), a_(step.input<float>(frame, 0)), b_(step.input<float>(frame, 1)),
        left_(*step.input<Lines>(frame, 3)), right_(*step.input<Lines>(frame, 4)), out_(step.output<float>(frame)),
        depth_(left_.along == Along::rows ? left_.length : dot_.depth),
        columns_(right_.along == Along::rows ? right_.length : dot_.columns) {
    if (right_.along == Along::columns) {
      depth_ = std::min<size_t>(depth_, right_.length);
      for (; columns_ > 0 && right_.at(columns_ - 1) == nullptr; --columns_) {
      }
    }
  }

  void run() {
    for (size_t row = 0; row < dot_.rows;) {
      for (count_ = 0; row < dot_.rows && count_ < rows_.size(); ++row) {
        rows_[count_] = {left_.along == Along::rows ? left_.at(row) : a_ + row * dot_.depth, out_ + row * dot_.columns};
        count_ += rows_[count_].a != nullptr ? 1 : 0;
      }
      if (right_.along == Along::columns && count_ <= few_rows) {
        by_columns();
      } else if (count_ > 0) {
        by_panels();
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
  static constexpr size_t cache_line = 64 / sizeof(float);
  // To pack a panel costs about as much as to multiply so many rows without it.
  static constexpr size_t few_rows = 3;
  static constexpr size_t lookahead = 1024;
  static constexpr std::array<float, panel_depth> zeros{};

  struct Row {
    const float* a;
    float* c;
  };

  /// One sum at a time, which reads a matrix of weights from its start to its end.
  void by_columns() {
    for (size_t column = 0; column < columns_; ++column) {
      const float* b = right_.at(column);
      for (const Row& row : std::span(rows_).first(b == nullptr ? 0 : count_)) {
        Vector sums{};
        size_t k = 0;
        for (; k + length <= depth_; k += length) {
          Vector x;
          Vector y;
          std::memcpy(&x, row.a + k, bytes);
          std::memcpy(&y, b + k, bytes);
          fetch(past(b, k + lookahead));
          sums += x * y;
        }
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (size_t lane = 0; lane < length; ++lane) {
          sum += sums[lane];
        }
        for (; k < depth_; ++k) {
          sum += row.a[k] * b[k];
        }
        row.c[column] += sum;
      }
    }
  }

  void by_panels() {
    const size_t blocks = (count_ + tallest - 1) / tallest;
    for (size_t column = 0; column < columns_; column += width) {
      for (size_t start = 0; start < depth_; start += panel_depth) {
        const size_t depth = std::min(panel_depth, depth_ - start);
        right_.along == Along::columns ? pack_columns(column, start, depth) : pack_rows(column, start, depth);
        std::span<const uint64_t> ahead = next_panel(column, start + depth);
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

  [[nodiscard]] const float* right_row(size_t k) const {
    return right_.along == Along::rows ? right_.at(k) : b_ + k * dot_.columns;
  }

  void pack_rows(size_t column, size_t start, size_t depth) {
    const size_t count = std::min(width, columns_ - column);
    for (size_t k = 0; k < depth; ++k) {
      const float* row = right_row(start + k);
      if (row != nullptr && count == width) {
        std::memcpy(&panel_[k * width], row + column, width * sizeof(float));
      } else {
        std::memset(&panel_[k * width], 0, width * sizeof(float));
        std::memcpy(&panel_[k * width], row == nullptr ? zeros.data() : row + column, count * sizeof(float));
      }
    }
  }

  void pack_columns(size_t column, size_t start, size_t depth) {
    for (size_t group = 0; group < width; group += length) {
      std::array<const float*, length> from{};
      for (size_t line = 0; line < length; ++line) {
        const float* found = right_.at(column + group + line);
        from[line] = found == nullptr ? zeros.data() : found + start;
      }
      size_t k = 0;
      for (; k + length <= depth; k += length) {
        transpose(from, k, &panel_[k * width + group], std::make_index_sequence<length>());
      }
      for (; k < depth; ++k) {
        for (size_t line = 0; line < length; ++line) {
          panel_[k * width + group + line] = from[line][k];
        }
      }
    }
  }

  /// Interleaving the first half of the lines with the second, once for each bit of their count, transposes them.
  template <size_t... lane>
  static void transpose(const std::array<const float*, length>& from, size_t k, float* to,
                        std::index_sequence<lane...> /*unused*/) {
    constexpr size_t passes = std::countr_zero(length);
    constexpr size_t half = length / 2;
    // A template argument would lose the vector attribute, hence the plain array.
    Vector lines[passes + 1][length];
#pragma GCC unroll 16
    for (size_t line = 0; line < length; ++line) {
      Vector loaded;
      std::memcpy(&loaded, from[line] + k, bytes);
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
  std::span<const uint64_t> next_panel(size_t column, size_t end) {
    const bool deeper = end < depth_;
    const bool last = !deeper && column + width >= columns_;
    column = deeper ? column : last ? 0 : column + width;
    const size_t start = deeper ? end : 0;
    size_t count = 0;
    const auto add = [&](const float* line, size_t from, size_t elements) {
      for (size_t at = 0; line != nullptr && at < elements; at += cache_line) {
        ahead_[count++] = past(line, from + at);
      }
    };
    if (right_.along == Along::columns) {
      // Whole columns of a matrix are followed by its other columns, and parts of them by their rest.
      const bool whole = past(right_.at(0), depth_) == past(right_.at(1), 0);
      for (size_t line = column; line < column + width; ++line) {
        add(right_.at(line), last ? depth_ * (whole ? columns_ : 1) : start, std::min(panel_depth, depth_ - start));
      }
    } else if (right_.along == Along::rows && !last) {
      for (size_t k = start; k < std::min(start + panel_depth, depth_); ++k) {
        add(right_.at(k), column, width);
      }
    }
    return std::span(ahead_).first(count);
  }

  /// It may be outside any buffer, so it is only a number.
  static uint64_t past(const float* line, size_t elements) {
    return reinterpret_cast<uint64_t>(line) + elements * sizeof(float);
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
      a[i / vectors] = rows[i / vectors].a + start;
    }
    for (size_t k = 0; k < depth; ++k) {
      if (k < ahead.size()) {
        fetch(ahead[k]);
      }
#pragma GCC unroll 24
      for (size_t i = 0; i < height * vectors; ++i) {
        Vector b;
        std::memcpy(&b, &panel_[k * width + i % vectors * length], bytes);
        sums[i] += a[i / vectors][k] * b;
      }
    }
#pragma GCC unroll 24
    for (size_t i = 0; i < height * vectors; ++i) {
      const Vector sum = sums[i];
      std::memcpy(rows[i / vectors].c + column + i % vectors * length, &sum, bytes);
    }
  }

  Dot dot_;
  const float *a_, *b_;
  const Lines &left_, &right_;
  float* out_;
  size_t depth_, columns_;
  size_t count_ = 0;
  std::array<Row, 256> rows_; ///< those that are not masked
  std::array<uint64_t, panel_depth * panel_columns / cache_line> ahead_;
  alignas(register_alignment) std::array<float, panel_depth * width> panel_;
};

struct Panels {
  template <int bytes> static void run(const Step& step, Frame& frame) {
    if (step.in[2].at != step.out) {
      std::memcpy(step.output<float>(frame), step.input<float>(frame, 2), step.count * sizeof(float));
    }
    PanelProduct<bytes>(step, frame).run();
  }
};

} // namespace

Routine panels_routine() { return vectorised<Panels>(); }

} // namespace ingot::tile

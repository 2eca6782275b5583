// The matrix product of two tiles. They are small enough for the cache, so blocking for registers is all it takes.
#include <cstring>

#include "device/cpu/tile/routines/routines.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

template <class T> struct Product {
  template <int bytes> static void run(const Step& step, Frame& frame) {
    const Dot dot = step.get<Dot>();
    Operands at{step.input<T>(frame, 0), step.input<T>(frame, 1), step.input<T>(frame, 2), step.output<T>(frame)};
    for (uint32_t matrix = 0; matrix < dot.batch; ++matrix) {
      multiply<bytes>(dot, at);
      at.a += size_t{dot.rows} * dot.depth;
      at.b += size_t{dot.depth} * dot.columns;
      at.c += size_t{dot.rows} * dot.columns;
      at.out += size_t{dot.rows} * dot.columns;
    }
    if (step.count == 1) {
      std::fill_n(at.out, lanes - 1, at.out[-1]);
    }
  }

private:
  struct Operands {
    const T *a, *b, *c;
    T* out;
  };

  // Two multiply-add units with a latency of four need eight sums in flight. Only AVX-512 has registers for sixteen.
  template <int bytes> static void multiply(const Dot& dot, const Operands& at) {
    const size_t vectors = dot.columns * sizeof(T) / bytes;
    if (vectors == 0) {
      in_blocks<sizeof(T), 1, 1>(dot, at);
    } else if (dot.rows < 8) {
      in_blocks<bytes, 1, 1>(dot, at);
    } else if (vectors == 1) {
      in_blocks<bytes, 8, 1>(dot, at);
    } else if (bytes == 64 && vectors >= 4) {
      in_blocks<bytes, 4, 4>(dot, at);
    } else {
      in_blocks<bytes, 4, 2>(dot, at);
    }
  }

  template <int bytes, size_t height, size_t vectors> static void in_blocks(const Dot& dot, const Operands& at) {
    for (size_t column = 0; column < dot.columns; column += vectors * bytes / sizeof(T)) {
      for (size_t row = 0; row < dot.rows; row += height) {
        const size_t corner = row * dot.columns + column;
        block<bytes, height, vectors>(dot, {at.a + row * dot.depth, at.b + column, at.c + corner, at.out + corner});
      }
    }
  }

  template <int bytes, size_t height, size_t vectors> static void block(const Dot& dot, const Operands& at) {
    using Vector [[gnu::vector_size(bytes)]] = T;
    constexpr size_t length = bytes / sizeof(T);
    const size_t columns = dot.columns;
    const size_t depth = dot.depth;
    // A template argument would lose the vector attribute, hence the plain array.
    Vector sums[height * vectors];
#pragma GCC unroll 16
    for (size_t i = 0; i < height * vectors; ++i) {
      Vector c;
      std::memcpy(&c, at.c + i / vectors * columns + i % vectors * length, bytes);
      sums[i] = c;
    }
    for (size_t k = 0; k < depth; ++k) {
#pragma GCC unroll 16
      for (size_t i = 0; i < height * vectors; ++i) {
        Vector b;
        std::memcpy(&b, at.b + k * columns + i % vectors * length, bytes);
        sums[i] += at.a[i / vectors * depth + k] * b;
      }
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < height * vectors; ++i) {
      const Vector sum = sums[i];
      std::memcpy(at.out + i / vectors * columns + i % vectors * length, &sum, bytes);
    }
  }
};

} // namespace

Routine dot_routine(Element element) {
  if (element == Element::i32) {
    return vectorised<Product<uint32_t>>();
  }
  return element == Element::f64 ? vectorised<Product<double>>() : vectorised<Product<float>>();
}

} // namespace ingot::tile

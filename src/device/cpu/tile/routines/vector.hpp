// Turns plain loops into routines for this processor's vector unit.
//
// Each routine is compiled once for each instruction set, through a target attribute on a function that inlines all of
// it. Compiler flags would not do: the linker could then pick an AVX-512 copy of some shared inline function.
#pragma once

#include <algorithm>
#include <tuple>
#include <utility>

#include "device/cpu/tile/executable.hpp"

namespace ingot::tile {

/// The bytes of the widest vectors in use: 16, 32 (AVX2) or 64 (AVX-512). INGOT_CPU_VECTOR_BITS lowers it.
int vector_bytes();

template <class Body, class... Args> [[gnu::flatten]] void run_baseline(Args... args) {
  Body::template run<16>(args...);
}

#if defined(__x86_64__)
template <class Body, class... Args> [[gnu::flatten, gnu::target("avx2,fma,bmi,bmi2")]] void run_avx2(Args... args) {
  Body::template run<32>(args...);
}

template <class Body, class... Args>
[[gnu::flatten, gnu::target("avx2,fma,bmi,bmi2,avx512f,avx512dq,avx512bw,avx512vl")]] void run_avx512(Args... args) {
  Body::template run<64>(args...);
}
#endif

/// `Body` has `template <int VectorBytes> static void run(...)`, with the parameters of `Pointer`.
template <class Body, class Pointer = Routine> Pointer vectorised() {
#if defined(__x86_64__)
  if (vector_bytes() == 64) {
    return run_avx512<Body>;
  }
  if (vector_bytes() == 32) {
    return run_avx2<Body>;
  }
#endif
  return run_baseline<Body>;
}

template <auto function, class = decltype(function)> struct Lanewise;

template <auto function, class Result, class... Operands> struct Lanewise<function, Result (*)(Operands...)> {
  static constexpr size_t arity = sizeof...(Operands);

  template <int> static void run(const Step& step, Frame& frame) {
    in_groups(step, frame, std::index_sequence_for<Operands...>());
  }

  /// For a function that no compiler vectorises: spends nothing on the lanes past the end.
  static void run_each(const Step& step, Frame& frame) { each(step, frame, std::index_sequence_for<Operands...>()); }

private:
  template <size_t... I> static void in_groups(const Step& step, Frame& frame, std::index_sequence<I...> /*unused*/) {
    const std::tuple inputs{step.input<Operands>(frame, I)...};
    const std::array<Input, arity> in{step.in[I]...};
    auto* out = step.output<Result>(frame);
    for (size_t at = 0, count = step.count; at < count; at += lanes) {
      group(out + at, std::get<I>(inputs) + ((at >> in[I].shift) & in[I].keep)...);
    }
  }

  static void group(Result* out, const Operands*... in) {
#pragma omp simd
    for (size_t lane = 0; lane < lanes; ++lane) {
      out[lane] = function(in[lane]...);
    }
  }

  template <size_t... I> static void each(const Step& step, Frame& frame, std::index_sequence<I...> /*unused*/) {
    auto* out = step.output<Result>(frame);
    for (uint32_t at = 0; at < step.count; ++at) {
      out[at] = function(step.input<Operands>(frame, I)[((at >> step.in[I].shift) & step.in[I].keep) + at % lanes]...);
    }
    if (step.count == 1) {
      std::fill_n(out + 1, lanes - 1, out[0]);
    }
  }
};

/// The element-wise routine of a function without branches, and of any other.
template <auto function> Routine lanewise() { return vectorised<Lanewise<function>>(); }
template <auto function> Routine one_by_one() { return Lanewise<function>::run_each; }

} // namespace ingot::tile

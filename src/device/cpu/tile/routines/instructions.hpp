// Instructions that no compiler finds from a plain loop. Vectors go by reference, since a caller has the registers for
// them only once it is inlined into a routine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ingot::tile {

constexpr size_t cache_line = 64;

/// The address may be outside any buffer, so it is only a number.
inline void fetch(uint64_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

// GCC keeps a vector's size only on a type that is a parameter.
template <class T, int bytes> struct Vectors {
  using Type [[gnu::vector_size(bytes)]] = T;
  using Unaligned [[gnu::vector_size(bytes), gnu::aligned(1), gnu::may_alias]] = T;
};
template <class T, int bytes> using VectorOf = typename Vectors<T, bytes>::Type;

template <int bytes> float sum_of_lanes(const VectorOf<float, bytes>& floats) {
  if constexpr (bytes == 2 * sizeof(float)) {
    return floats[0] + floats[1];
  } else {
    return [&]<size_t... lane>(std::index_sequence<lane...>) {
      return sum_of_lanes<bytes / 2>(__builtin_shufflevector(floats, floats, lane...) +
                                     __builtin_shufflevector(floats, floats, (lane + sizeof...(lane))...));
    }(std::make_index_sequence<bytes / sizeof(float) / 2>());
  }
}

/// Extends a uint16_t, a uint8_t or an int8_t to each lane. They need not be aligned.
template <class Item> void widen(VectorOf<uint32_t, 16>& words, const void* from) {
  VectorOf<Item, 4 * sizeof(Item)> items;
  std::memcpy(&items, from, sizeof(items));
  words = __builtin_convertvector(items, VectorOf<uint32_t, 16>);
}

/// A bit for each lane that is not 0.
inline uint32_t nonzero_lanes(const VectorOf<uint32_t, 16>& words) {
#if defined(__x86_64__)
  return _mm_movemask_ps(reinterpret_cast<__m128>(words == 0)) ^ 0xFU;
#else
  const auto bits = (words != 0) & VectorOf<uint32_t, 16>{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

#if defined(__x86_64__)
template <class Item> [[gnu::target("avx2")]] void widen(VectorOf<uint32_t, 32>& words, const void* from) {
  const auto* items = static_cast<const __m128i_u*>(from);
  words = reinterpret_cast<VectorOf<uint32_t, 32>>(std::is_signed_v<Item> ? _mm256_cvtepi8_epi32(_mm_loadl_epi64(items))
                                                   : sizeof(Item) == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64(items))
                                                                       : _mm256_cvtepu16_epi32(_mm_loadu_si128(items)));
}

// Without a mask, GCC 12 warns of a variable in its own header.
template <class Item> [[gnu::target("avx512f")]] void widen(VectorOf<uint32_t, 64>& words, const void* from) {
  const auto* items = static_cast<const __m128i_u*>(from);
  words = reinterpret_cast<VectorOf<uint32_t, 64>>(
      std::is_signed_v<Item> ? _mm512_maskz_cvtepi8_epi32(0xFFFF, _mm_loadu_si128(items))
      : sizeof(Item) == 1
          ? _mm512_maskz_cvtepu8_epi32(0xFFFF, _mm_loadu_si128(items))
          : _mm512_maskz_cvtepu16_epi32(0xFFFF, _mm256_loadu_si256(static_cast<const __m256i_u*>(from))));
}

[[gnu::target("avx2")]] inline uint32_t nonzero_lanes(const VectorOf<uint32_t, 32>& words) {
  return _mm256_movemask_ps(reinterpret_cast<__m256>(words == 0)) ^ 0xFFU;
}

[[gnu::target("avx512f")]] inline uint32_t nonzero_lanes(const VectorOf<uint32_t, 64>& words) {
  return _mm512_test_epi32_mask(reinterpret_cast<__m512i>(words), reinterpret_cast<__m512i>(words));
}

/// Each lane takes the one at its place, modulo their number.
[[gnu::target("avx2")]] inline void permute(VectorOf<uint32_t, 32>& words, const VectorOf<uint32_t, 32>& places) {
  const __m256i moved =
      _mm256_permutevar8x32_epi32(reinterpret_cast<__m256i>(words), reinterpret_cast<__m256i>(places));
  words = reinterpret_cast<VectorOf<uint32_t, 32>>(moved);
}

[[gnu::target("avx512f")]] inline void permute(VectorOf<uint32_t, 64>& words, const VectorOf<uint32_t, 64>& places) {
  const __m512i moved =
      _mm512_maskz_permutexvar_epi32(0xFFFF, reinterpret_cast<__m512i>(places), reinterpret_cast<__m512i>(words));
  words = reinterpret_cast<VectorOf<uint32_t, 64>>(moved);
}
#endif

} // namespace ingot::tile

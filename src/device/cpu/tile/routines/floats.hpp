// Reads the elements of a product's operands as floats, from memory that need not be aligned.
#pragma once

#include <cstring>
#include <type_traits>

#include "device/cpu/tile/routines/instructions.hpp"
#include "device/cpu/tile/routines/lines.hpp"
#include "device/cpu/tile/routines/narrow_float.hpp"

namespace ingot::tile {

/// The bits of an element: as wide as it is in memory, or zero-extended as a register has them.
template <Element kind, class Bits> struct Stored {
  using Loaded = Stored<kind, uint32_t>;
  Bits bits;

  static float value(uint32_t code) {
    if constexpr (kind == Element::i8) {
      return static_cast<float>(static_cast<int32_t>(code << 24U) >> 24U);
    } else if constexpr (kind == Element::f8e4m3) {
      return Float8E4M3::decode(code);
    } else if constexpr (kind == Element::f32) {
      return std::bit_cast<float>(code);
    } else {
      return std::conditional_t<kind == Element::f16, Float16, BFloat16>::decode(code);
    }
  }
};

/// Calls `body` with an item of the type in which memory holds such an element, for which has_lines() is true.
void with_stored(Element element, const auto& body) {
  switch (element) {
  case Element::i8:
    return body(Stored<Element::i8, int8_t>());
  case Element::f8e4m3:
    return body(Stored<Element::f8e4m3, uint8_t>());
  case Element::f16:
    return body(Stored<Element::f16, uint16_t>());
  case Element::bf16:
    return body(Stored<Element::bf16, uint16_t>());
  default:
    return body(Stored<Element::f32, uint32_t>());
  }
}

template <int bytes> struct Floats {
  using Vector = VectorOf<float, bytes>;
  static constexpr size_t length = bytes / sizeof(float);

  static void read(Vector& to, const float* from) { std::memcpy(&to, from, bytes); }

  template <Element kind, class Bits> static void read(Vector& to, const Stored<kind, Bits>* from) {
    VectorOf<uint32_t, bytes> words;
    if constexpr (sizeof(Bits) == sizeof(float)) {
      std::memcpy(&words, from, bytes);
    } else {
      widen<Bits>(words, from);
    }
    if constexpr (kind == Element::i8) {
      constexpr unsigned unset = std::is_signed_v<Bits> ? 0 : 24;
      to = __builtin_convertvector(reinterpret_cast<VectorOf<int32_t, bytes>>(words << unset) >> unset, Vector);
    } else if constexpr (kind == Element::f32 || kind == Element::bf16) {
      to = reinterpret_cast<Vector>(words << (32U - width(kind)));
    } else {
      std::array<uint32_t, length> codes;
      std::array<float, length> floats;
      std::memcpy(codes.data(), &words, bytes);
#pragma omp simd
      for (size_t lane = 0; lane < length; ++lane) {
        floats[lane] = Stored<kind, Bits>::value(codes[lane]);
      }
      read(to, floats.data());
    }
  }

  template <class Item> static float element(const Item* from) {
    Item item;
    std::memcpy(&item, from, sizeof(Item));
    if constexpr (std::is_same_v<Item, float>) {
      return item;
    } else {
      return Item::value(static_cast<uint32_t>(item.bits));
    }
  }

  /// It may be outside any buffer, so it is only a number.
  template <class Item> static uint64_t past(const Item* line, size_t elements) {
    return reinterpret_cast<uint64_t>(line) + elements * sizeof(Item);
  }
};

} // namespace ingot::tile

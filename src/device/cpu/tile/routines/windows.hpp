// Gathers for many rows that share their indices. Those of a convolution over few channels, or of a strided slice, lie
// in a few windows of memory, each of which takes one load and one permutation.
#pragma once

#include <algorithm>
#include <array>

#include "device/cpu/tile/routines/instructions.hpp"

namespace ingot::tile {

/// For one vector of elements of 4 bytes.
template <int bytes> class Windows {
public:
  using Vector = VectorOf<uint32_t, bytes>;
  static constexpr uint32_t length = bytes / sizeof(uint32_t);

  /// All indices are from `least` to `most`, which span at least a vector. No window reaches outside those.
  Windows(const int32_t* index, int64_t least, int64_t most) {
    Vector indices;
    std::memcpy(&indices, index, bytes);
    for (int64_t covered = least; count_ < most_windows;) {
      int64_t next = most + 1;
      for (uint32_t lane = 0; lane < length; ++lane) {
        next = std::min<int64_t>(next, index[lane] >= covered ? index[lane] : next);
      }
      if (next > most) {
        found_ = true;
        break;
      }
      starts_[count_] = std::min(next, most + 1 - length);
      places_[count_] = indices - static_cast<uint32_t>(starts_[count_]);
      covered = starts_[count_++] + length;
    }
  }

  /// False if the indices are too far apart.
  [[nodiscard]] bool found() const { return found_; }

  /// `origin` is the address of index 0.
  void gather(std::array<uint32_t, length>& found, uint64_t origin) const {
    Vector to{};
    for (size_t window = 0; window < count_; ++window) {
      Vector words;
      std::memcpy(&words, reinterpret_cast<const void*>(origin + starts_[window] * sizeof(uint32_t)), bytes);
      permute(words, places_[window]);
      to = places_[window] < length ? words : to;
    }
    std::memcpy(found.data(), &to, bytes);
  }

private:
  static constexpr size_t most_windows = length / 2;

  // A template argument would lose the vector attribute, hence the plain array.
  Vector places_[most_windows];
  std::array<int64_t, most_windows> starts_;
  size_t count_ = 0;
  bool found_ = false;
};

} // namespace ingot::tile

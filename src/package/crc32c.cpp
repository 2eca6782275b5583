#include "package/crc32c.hpp"

#include <array>
#include <bit>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#endif

namespace ingot {
namespace {

static_assert(std::endian::native == std::endian::little, "packages are little-endian, and are used in place");

// A state is a polynomial over GF(2) with its bits reversed: the top bit is the constant term.
constexpr std::uint32_t times_x(std::uint32_t state) { return (state >> 1) ^ ((state & 1) != 0 ? 0x82F63B78 : 0); }

/// kTables[i][b] is the state after the byte b and then i zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t state = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) {
        state = times_x(state);
      }
      table[byte] = state;
    }
  }
  return tables;
}();

std::uint64_t load_word(const std::byte* at) {
  std::uint64_t word = 0;
  std::memcpy(&word, at, sizeof(word));
  return word;
}

#if defined(__x86_64__)
constexpr std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) {
    product ^= (a >> 31) * b;
  }
  return product;
}

constexpr std::size_t kLaneBytes = std::size_t{1} << 15;

/// x^(8 * kLaneBytes): multiplying a state by it is the same as feeding it a lane of zeros.
constexpr std::uint32_t kLaneShift = [] {
  std::uint32_t power = times_x(0x80000000);
  for (std::size_t bits = 1; bits < 8 * kLaneBytes; bits *= 2) {
    power = multiply(power, power);
  }
  return power;
}();

// The instruction takes three cycles and can start every cycle, so three independent lanes triple its rate.
[[gnu::target("sse4.2")]] std::uint32_t crc32c_sse(std::span<const std::byte> bytes, std::uint32_t crc) {
  std::uint64_t state = ~crc;
  for (; bytes.size() >= 3 * kLaneBytes; bytes = bytes.subspan(3 * kLaneBytes)) {
    std::uint64_t second = 0;
    std::uint64_t third = 0;
    for (std::size_t i = 0; i < kLaneBytes; i += 8) {
      state = _mm_crc32_u64(state, load_word(&bytes[i]));
      second = _mm_crc32_u64(second, load_word(&bytes[i + kLaneBytes]));
      third = _mm_crc32_u64(third, load_word(&bytes[i + 2 * kLaneBytes]));
    }
    state = multiply(static_cast<std::uint32_t>(state), kLaneShift) ^ second;
    state = multiply(static_cast<std::uint32_t>(state), kLaneShift) ^ third;
  }
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    state = _mm_crc32_u64(state, load_word(bytes.data()));
  }
  return crc32c_portable(bytes, ~static_cast<std::uint32_t>(state));
}
#endif

} // namespace

std::uint32_t crc32c_portable(std::span<const std::byte> bytes, std::uint32_t crc) {
  std::uint32_t state = ~crc;
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    const std::uint64_t word = load_word(bytes.data()) ^ state;
    state = 0;
    for (std::size_t i = 0; i < 8; ++i) {
      state ^= kTables[7 - i][(word >> (8 * i)) & 0xFF];
    }
  }
  for (const std::byte byte : bytes) {
    state = (state >> 8) ^ kTables[0][(state ^ std::to_integer<std::uint32_t>(byte)) & 0xFF];
  }
  return ~state;
}

std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t crc) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) {
    return crc32c_sse(bytes, crc);
  }
#endif
  return crc32c_portable(bytes, crc);
}

} // namespace ingot

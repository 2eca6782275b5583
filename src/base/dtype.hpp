#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string_view>

namespace ingot {

enum class DType : std::uint8_t {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  float8_e4m3fn,
  float8_e5m2,
  complex64,
};

struct DTypeInfo {
  std::string_view name; ///< in plans, and in PyTorch
  std::string_view safetensors_name;
  std::uint8_t size;        ///< in bytes
  std::uint8_t dlpack_code; ///< a DLDataTypeCode; DLPack's `bits` is 8 * size and its `lanes` is 1
};

/// Indexed by DType.
inline constexpr std::array<DTypeInfo, 16> kDTypes{{
    {"bool", "BOOL", 1, 6},
    {"int8", "I8", 1, 0},
    {"int16", "I16", 2, 0},
    {"int32", "I32", 4, 0},
    {"int64", "I64", 8, 0},
    {"uint8", "U8", 1, 1},
    {"uint16", "U16", 2, 1},
    {"uint32", "U32", 4, 1},
    {"uint64", "U64", 8, 1},
    {"float16", "F16", 2, 2},
    {"bfloat16", "BF16", 2, 4},
    {"float32", "F32", 4, 2},
    {"float64", "F64", 8, 2},
    {"float8_e4m3fn", "F8_E4M3", 1, 10},
    {"float8_e5m2", "F8_E5M2", 1, 12},
    {"complex64", "C64", 8, 5},
}};

constexpr const DTypeInfo& info_of(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }
constexpr std::int64_t size_of(DType dtype) { return info_of(dtype).size; }
constexpr std::string_view name_of(DType dtype) { return info_of(dtype).name; }

constexpr bool is_floating(DType dtype) { return dtype >= DType::float16 && dtype <= DType::float8_e5m2; }
/// True for bool too.
constexpr bool is_integral(DType dtype) { return dtype <= DType::uint64; }

template <class Predicate> constexpr std::optional<DType> find_dtype(Predicate matches) {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (matches(kDTypes[i])) {
      return static_cast<DType>(i);
    }
  }
  return std::nullopt;
}

constexpr std::optional<DType> dtype_from_name(std::string_view name) {
  return find_dtype([&](const DTypeInfo& info) { return info.name == name; });
}

constexpr std::optional<DType> dtype_from_safetensors(std::string_view name) {
  return find_dtype([&](const DTypeInfo& info) { return info.safetensors_name == name; });
}

constexpr std::optional<DType> dtype_from_dlpack(unsigned code, unsigned bits, unsigned lanes = 1) {
  return find_dtype(
      [&](const DTypeInfo& info) { return info.dlpack_code == code && info.size * 8U == bits && lanes == 1; });
}

inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

} // namespace ingot

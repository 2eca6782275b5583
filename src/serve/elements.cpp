#include "serve/elements.hpp"

#include <bit>
#include <charconv>
#include <cstring>
#include <optional>

#include "device/small_float.hpp"

namespace ingot::serve {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool is_signed(DType dtype) { return dtype >= DType::int8 && dtype <= DType::int64; }

device::SmallFloat format_of(DType dtype) { return dtype == DType::float16 ? device::kFloat16 : device::kBFloat16; }

std::optional<double> real_of(const Atom& atom) {
  if (const auto* text = std::get_if<std::string_view>(&atom)) {
    return *text == "NaN"         ? std::optional(std::numeric_limits<double>::quiet_NaN())
           : *text == "Infinity"  ? std::optional(kInfinity)
           : *text == "-Infinity" ? std::optional(-kInfinity)
                                  : std::nullopt;
  }
  if (const auto* integer = std::get_if<std::int64_t>(&atom)) {
    return static_cast<double>(*integer);
  }
  if (const auto* large = std::get_if<std::uint64_t>(&atom)) {
    return static_cast<double>(*large);
  }
  const auto* real = std::get_if<double>(&atom);
  return real != nullptr ? std::optional(*real) : std::nullopt;
}

double decode_real(DType dtype, std::uint64_t bits) {
  const auto low = static_cast<std::uint32_t>(bits);
  return dtype == DType::float64   ? std::bit_cast<double>(bits)
         : dtype == DType::float32 ? std::bit_cast<float>(low)
                                   : decode(format_of(dtype), low);
}

std::optional<std::uint64_t> bits_of(DType dtype, const Atom& atom) {
  if (is_floating(dtype)) {
    const std::optional<double> real = real_of(atom);
    if (!real) {
      return std::nullopt;
    }
    const std::uint64_t bits = dtype == DType::float64   ? std::bit_cast<std::uint64_t>(*real)
                               : dtype == DType::float32 ? std::bit_cast<std::uint32_t>(static_cast<float>(*real))
                                                         : encode(format_of(dtype), *real);
    return std::isinf(decode_real(dtype, bits)) == std::isinf(*real) ? std::optional(bits) : std::nullopt;
  }
  if (const auto* flag = std::get_if<bool>(&atom); flag != nullptr && dtype == DType::boolean) {
    return *flag ? 1 : 0;
  }
  if (const auto* large = std::get_if<std::uint64_t>(&atom); large != nullptr && dtype == DType::uint64) {
    return *large;
  }
  const auto* integer = std::get_if<std::int64_t>(&atom);
  const std::int64_t magnitude_bits = dtype == DType::boolean ? 1 : (8 * size_of(dtype)) - (is_signed(dtype) ? 1 : 0);
  const std::int64_t beyond = integer != nullptr ? *integer >> std::min<std::int64_t>(magnitude_bits, 63) : 1;
  return beyond == 0 || (beyond == -1 && is_signed(dtype)) ? std::optional<std::uint64_t>(*integer) : std::nullopt;
}

char* write_real(DType dtype, double value, char* to, char* end) {
  const std::string_view word = std::isnan(value)                   ? R"("NaN")"
                                : value == kInfinity                ? R"("Infinity")"
                                : value == -kInfinity               ? R"("-Infinity")"
                                : value == 0 && std::signbit(value) ? "-0.0"
                                                                    : "";
  if (!word.empty()) {
    return std::ranges::copy(word, to).out;
  }
  return dtype == DType::float64 ? std::to_chars(to, end, value).ptr
                                 : std::to_chars(to, end, static_cast<float>(value)).ptr;
}

} // namespace

bool read_element(DType dtype, const Atom& atom, std::string& bytes) {
  const std::optional<std::uint64_t> bits = bits_of(dtype, atom);
  if (bits) {
    bytes.append(reinterpret_cast<const char*>(&*bits), static_cast<std::size_t>(size_of(dtype)));
  }
  return bits.has_value();
}

std::size_t width_of(DType dtype) {
  return size_of(dtype) == 8 ? 25 : is_floating(dtype) ? 16 : size_of(dtype) == 4 ? 12 : 7;
}

void write_elements(DType dtype, std::string_view bytes, std::string& json) {
  const auto item = static_cast<std::size_t>(size_of(dtype));
  std::array<char, 32> text{','};
  char* const begin = text.data() + 1;
  char* const limit = text.data() + text.size();
  for (std::size_t at = 0; at < bytes.size(); at += item) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, bytes.data() + at, item);
    const std::size_t unused = 64 - (8 * item);
    char* const end =
        is_floating(dtype)        ? write_real(dtype, decode_real(dtype, bits), begin, limit)
        : dtype == DType::boolean ? std::ranges::copy(std::string_view(bits != 0 ? "true" : "false"), begin).out
        : is_signed(dtype)        ? std::to_chars(begin, limit, static_cast<std::int64_t>(bits << unused) >> unused).ptr
                                  : std::to_chars(begin, limit, bits).ptr;
    json.append(at == 0 ? begin : text.data(), end);
  }
}

} // namespace ingot::serve

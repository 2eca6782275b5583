#include "base/text.hpp"

#include <array>
#include <bit>

namespace ingot {
namespace {

struct Character {
  std::uint32_t code = 0;
  std::size_t bytes = 0; ///< 0 when the text does not start with UTF-8
};

Character decode(std::string_view text) {
  const auto lead = static_cast<std::uint8_t>(text[0]);
  const auto bytes = static_cast<std::size_t>(std::countl_one(lead));
  if (bytes == 0) {
    return {lead, 1};
  }
  if (bytes == 1 || bytes > 4 || bytes > text.size()) {
    return {};
  }
  std::uint32_t code = lead & (0x7FU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xC0) != 0x80) {
      return {};
    }
    code = code << 6 | (next & 0x3F);
  }
  constexpr std::array<std::uint32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < kSmallest[bytes] || code > 0x10FFFF || surrogate ? Character{} : Character{code, bytes};
}

bool steers(std::uint32_t code) {
  return code < 0x20 || (code >= 0x7F && code <= 0x9F) || code == 0x61C || code == 0x200E || code == 0x200F ||
         (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
}

void append_escape(std::string& text, std::uint32_t code) {
  text += code > 0xFF ? "\\u" : "\\x";
  for (int shift = code > 0xFF ? 12 : 4; shift >= 0; shift -= 4) {
    text += "0123456789abcdef"[(code >> shift) & 0xF];
  }
}

} // namespace

std::string plain_text(std::string_view text, Newlines newlines) {
  std::string plain;
  while (!text.empty()) {
    const auto [code, bytes] = decode(text);
    if (bytes == 0) {
      append_escape(plain, static_cast<std::uint8_t>(text[0]));
    } else if (steers(code) && (code != '\n' || newlines == Newlines::escape)) {
      append_escape(plain, code);
    } else {
      plain += text.substr(0, bytes);
    }
    text.remove_prefix(bytes == 0 ? 1 : bytes);
  }
  return plain;
}

} // namespace ingot

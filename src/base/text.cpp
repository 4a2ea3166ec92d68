#include "src/base/text.hpp"

#include <array>
#include <charconv>

namespace muon {
namespace {

template <typename Number>
void append_number(std::string& text, Number value) {
  std::array<char, 32> digits{};
  text.append(digits.data(),
              std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
}

}  // namespace

void append_integer(std::string& text, int64_t value) { append_number(text, value); }

void append(std::string& text, std::string_view part) { text += part; }

void append(std::string& text, double value) { append_number(text, value); }

void append(std::string& text, std::span<const int64_t> values) {
  text += '[';
  for (size_t i = 0; i < values.size(); ++i) {
    if (i > 0) text += ", ";
    append_integer(text, values[i]);
  }
  text += ']';
}

std::string json_string(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20) {
      result += "\\u00";
      result += kHex[code / 16];
      result += kHex[code % 16];
      continue;
    }
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter;
  }
  return result + '"';
}

bool is_utf8(std::string_view text) {
  constexpr std::array<uint32_t, 4> kSmallest = {0, 0x80, 0x800, 0x10000};
  for (size_t at = 0; at < text.size();) {
    const auto lead = static_cast<unsigned char>(text[at++]);
    if (lead < 0x80) continue;
    if (lead < 0xC0 || lead > 0xF4) return false;
    const size_t tail = 1 + size_t{lead >= 0xE0} + size_t{lead >= 0xF0};
    uint32_t code = lead & (0x3FU >> tail);
    for (size_t i = 0; i < tail; ++i, ++at) {
      if (at == text.size() || (text[at] & 0xC0) != 0x80) return false;
      code = code << 6U | (static_cast<unsigned char>(text[at]) & 0x3FU);
    }
    if (code < kSmallest[tail] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
      return false;
  }
  return true;
}

}  // namespace muon

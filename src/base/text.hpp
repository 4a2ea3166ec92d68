// Building messages and JSON, independent of the host's locale.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace muon {

void append_integer(std::string& text, int64_t value);
void append(std::string& text, std::string_view part);
// The shortest digits that read back as `value`.
void append(std::string& text, double value);
// As a list: [4, 8].
void append(std::string& text, std::span<const int64_t> values);

template <std::integral Integer>
void append(std::string& text, Integer value) {
  append_integer(text, static_cast<int64_t>(value));
}

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

// `format` gives anything that append() takes.
template <typename Items, typename Format>
std::string join(const Items& items, std::string_view separator, const Format& format) {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += std::exchange(before, separator);
    append(text, format(item));
  }
  return text;
}

// `text` as a JSON string, with its quotes.
std::string json_string(std::string_view text);

bool is_utf8(std::string_view text);

}  // namespace muon

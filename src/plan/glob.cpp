#include "src/plan/glob.hpp"

#include <cstddef>

namespace muon {
namespace {

// Removes and returns the first character. UTF-8 sequences compare as their code points do.
std::string_view take_character(std::string_view& text) {
  size_t length = 1;
  while (length < text.size() && (text[length] & 0xC0) == 0x80) ++length;
  const std::string_view character = text.substr(0, length);
  text.remove_prefix(length);
  return character;
}

bool set_contains(std::string_view set, std::string_view character) {
  while (!set.empty()) {
    const std::string_view low = take_character(set);
    std::string_view high = low;
    if (set.size() > 1 && set.front() == '-') {
      set.remove_prefix(1);
      high = take_character(set);
    }
    if (low <= character && character <= high) return true;
  }
  return false;
}

// Removes the pattern's first item, which is not a star, and says whether it matches.
bool take_match(std::string_view& pattern, std::string_view character) {
  const std::string_view item = take_character(pattern);
  if (item == "[") {
    const size_t first = pattern.starts_with('!') ? 1 : 0;
    const size_t close = pattern.find(']', first + 1);
    if (close != std::string_view::npos) {
      const bool inside = set_contains(pattern.substr(first, close - first), character);
      pattern.remove_prefix(close + 1);
      return inside == (first == 0);
    }
  }
  return item == "?" || item == character;
}

}  // namespace

bool glob_matches(std::string_view pattern, std::string_view name) {
  // After a mismatch only the latest star needs to take one more character.
  bool starred = false;
  std::string_view star_pattern;
  std::string_view star_name;
  while (!name.empty()) {
    if (pattern.starts_with('*')) {
      pattern.remove_prefix(1);
      starred = true;
      star_pattern = pattern;
      star_name = name;
    } else if (pattern.empty() || !take_match(pattern, take_character(name))) {
      if (!starred) return false;
      take_character(star_name);
      pattern = star_pattern;
      name = star_name;
    }
  }
  return pattern.find_first_not_of('*') == std::string_view::npos;
}

}  // namespace muon

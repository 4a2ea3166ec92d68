#include "report.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>

namespace bench {
namespace {

template <typename Value>
std::string printed(const char* format, Value value) {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), format, value);
  return text.data();
}

std::string with_unit(double value, Unit unit) {
  switch (unit) {
    case Unit::kSeconds:
      return printed("%.2f ms", value * 1e3);
    case Unit::kBytes:
      return printed("%.1f MB", value / 1e6);
    case Unit::kRatio:
      return printed("%.3f", value);
    case Unit::kFlops:
      return printed("%.2f GFLOP", value / 1e9);
    case Unit::kFlopsPerSecond:
      return printed("%.1f GFLOP/s", value / 1e9);
    default:
      return printed("%.0f", value);
  }
}

std::string quoted(const std::string& text) {
  std::string json = "\"";
  for (const char letter : text) {
    const int code = static_cast<unsigned char>(letter);
    json += code < ' ' || code == '"' || code == '\\' ? printed("\\u%04x", code)
                                                      : std::string(1, letter);
  }
  return json + "\"";
}

}  // namespace

void Report::add(const char* key, const char* label, const std::string& text) {
  rows_.push_back({key, label, quoted(text), text});
}

void Report::add(const char* key, const char* label, double value, Unit unit) {
  rows_.push_back({key, label, std::isfinite(value) ? printed("%.15g", value) : "null",
                   with_unit(value, unit)});
}

std::string Report::table() const {
  size_t width = 0;
  for (const Row& row : rows_) width = std::max(width, row.label.size());
  std::string table;
  for (const Row& row : rows_) {
    table += row.label + std::string(width + 2 - row.label.size(), ' ') + row.text + "\n";
  }
  return table;
}

std::string Report::json() const {
  std::string json;
  for (const Row& row : rows_) {
    json += (json.empty() ? "{\n  " : ",\n  ") + quoted(row.key) + ": " + row.json;
  }
  return json + "\n}\n";
}

}  // namespace bench

// Named figures, printed as a table or as JSON.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace bench {

enum class Unit : uint8_t { kCount, kSeconds, kBytes, kRatio, kFlops, kFlopsPerSecond };

class Report {
 public:
  // `key` is for JSON, and `label` for the table.
  void add(const char* key, const char* label, const std::string& text);
  void add(const char* key, const char* label, double value, Unit unit);

  [[nodiscard]] std::string table() const;
  [[nodiscard]] std::string json() const;

 private:
  struct Row {
    std::string key;
    std::string label;
    std::string json;
    std::string text;
  };

  std::vector<Row> rows_;
};

}  // namespace bench

// A strict JSON reader. It builds no tree, so a manifest of millions of pieces costs little memory.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "src/base/error.hpp"

namespace muon::checkpoint {

inline constexpr int kMaxJsonDepth = 16;

template <typename... Parts>
[[noreturn]] void corrupt(const Parts&... parts) {
  fail(MUON_ERROR_CORRUPT, parts...);
}

class JsonObject;

// One value, as a view of text that is known to be valid. Asking for another type than it has
// throws MUON_ERROR_CORRUPT.
class Json {
 public:
  // Checks all of `text`, which must outlive the result.
  static Json parse(std::string_view text);

  [[nodiscard]] std::string string() const;
  // A whole number from 0 to `largest`, written without a fraction or an exponent.
  [[nodiscard]] int64_t integer(int64_t largest = INT64_MAX) const;
  [[nodiscard]] std::vector<int64_t> integers(size_t max_count, int64_t largest) const;
  [[nodiscard]] std::vector<Json> items(size_t max_count) const;
  // A key that appears twice is refused.
  [[nodiscard]] JsonObject object(size_t max_count = 1024) const;

 private:
  explicit Json(std::string_view text) : text_(text) {}
  [[noreturn]] void expected(std::string_view what) const;

  std::string_view text_;
};

class JsonObject {
 public:
  [[nodiscard]] Json at(std::string_view key) const;

  std::map<std::string, Json, std::less<>> members;
};

}  // namespace muon::checkpoint

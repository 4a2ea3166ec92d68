// Integer helpers, and arithmetic that refuses to overflow.
#pragma once

#include <cstdint>
#include <iterator>

#include "src/base/error.hpp"

namespace muon {

inline constexpr int64_t kMaxElements = int64_t{1} << 44;
// Step counts become doubles in the bias corrections.
inline constexpr int64_t kMaxStepCount = int64_t{1} << 53;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The length of a container whose size the library's limits keep far below 2^31.
template <typename Container>
constexpr int32_t count_of(const Container& container) {
  return static_cast<int32_t>(std::size(container));
}

inline int64_t checked_add(int64_t left, int64_t right) {
  int64_t sum = 0;
  if (__builtin_add_overflow(left, right, &sum)) refuse(left, " + ", right, " overflows 64 bits");
  return sum;
}

inline int64_t checked_mul(int64_t left, int64_t right) {
  int64_t product = 0;
  if (__builtin_mul_overflow(left, right, &product)) {
    refuse(left, " * ", right, " overflows 64 bits");
  }
  return product;
}

}  // namespace muon

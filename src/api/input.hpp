// Reading the caller's arrays, strings and numbers under the ABI's rules.
#pragma once

#include <muon.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/common/dtype.hpp"
#include "src/base/numbers.hpp"

namespace muon {

void check_array(const void* data, int64_t count, int64_t limit, const char* what);

template <typename Value>
std::vector<Value> read_array(const Value* data, int32_t count, int64_t limit, const char* what) {
  check_array(data, count, limit, what);
  return {data, data + count};
}

// The place for a result, cleared.
template <typename Value>
Value& output(Value* place, const char* what) {
  if (place == nullptr) refuse("the place for the ", what, " is NULL");
  return *place = Value{};
}

std::string read_name(const char* name, const char* what);
std::vector<std::string> read_names(const char* const* names, int32_t count, int64_t limit,
                                    const char* what);

// One of 0 to `last`.
int32_t read_choice(int32_t value, int32_t last, const char* what);
int32_t read_flags(int32_t flags, int32_t known);
// One of 0 to `count` - 1.
int32_t read_index(int32_t index, int32_t count, const char* what);
Dtype read_dtype(muon_dtype dtype, Dtype fallback = Dtype::kF32, const char* what = "dtype");
// Finite, and not negative.
double read_amount(double value, const char* what);
int64_t read_amount(int64_t value, const char* what);
// At most a year, so that adding it to a clock cannot overflow.
std::chrono::milliseconds read_timeout(int64_t timeout_ms);

}  // namespace muon

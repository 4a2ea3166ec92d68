// Reading the caller's structs, arrays, strings and numbers under the ABI's rules.
#pragma once

#include <muon.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "kernels/common/dtype.hpp"
#include "src/base/numbers.hpp"

namespace muon {

// Refuses NULL, a struct smaller than `known`, and a longer one with anything set past that.
void check_struct(const void* source, size_t known, const char* what);
// As check_struct(), for a struct that the library fills in: what follows `known` is left alone.
void check_output_struct(const void* target, size_t known, const char* what);
void check_array(const void* data, int64_t count, int64_t limit, const char* what);

template <typename Struct>
Struct read_struct(const Struct* source, const char* what) {
  check_struct(source, sizeof(Struct), what);
  const Struct value = *source;
  if constexpr (requires { value.reserved; }) {
    if (value.reserved != 0) refuse(what, ": the reserved field is not zero");
  }
  return value;
}

template <typename Struct>
void write_struct(Struct* target, Struct value, const char* what) {
  check_output_struct(target, sizeof(Struct), what);
  value.struct_size = target->struct_size;
  *target = value;
}

// The elements lie `struct_size` bytes apart, which is more than sizeof for a newer caller.
template <typename Struct>
std::vector<Struct> read_structs(const Struct* first, int32_t count, int64_t limit,
                                 const char* what) {
  check_array(first, count, limit, what);
  std::vector<Struct> values;
  for (size_t index = 0; index < static_cast<size_t>(count); ++index) {
    const auto* bytes = reinterpret_cast<const std::byte*>(first) + index * first->struct_size;
    values.push_back(read_struct(reinterpret_cast<const Struct*>(bytes), what));
    if (values.back().struct_size != first->struct_size) {
      refuse(what, ": element ", index, " has another struct_size than the first");
    }
  }
  return values;
}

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

// Reading and filling the structs of a caller whose muon.h may be older or newer than ours.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "src/api/input.hpp"
#include "src/api/struct_sizes.hpp"

namespace muon {

// Gives the struct's size. Refuses NULL, and a size that no version of muon.h gives it.
size_t checked_size(const void* given, size_t first_size, const char* what);
// Refuses a struct that has anything set past its first `known` bytes.
void check_tail(const void* given, size_t size, size_t known, const char* what);

// The fields that both sides know. Those that an older caller lacks are zero.
template <typename Struct>
Struct known_fields(const Struct* given, const char* what) {
  const size_t size = checked_size(given, FirstSize<Struct>::value, what);
  Struct value{};
  std::memcpy(&value, given, std::min(size, sizeof value));
  return value;
}

template <typename Struct>
Struct read_struct(const Struct* given, const char* what) {
  const Struct value = known_fields(given, what);
  check_tail(given, value.struct_size, sizeof value, what);
  if constexpr (requires { value.reserved; }) {
    if (value.reserved != 0) refuse(what, ": the reserved field is not zero");
  }
  return value;
}

// A newer caller's further fields are left alone.
template <typename Struct>
void write_struct(Struct* target, Struct value, const char* what) {
  const size_t size = checked_size(target, FirstSize<Struct>::value, what);
  value.struct_size = static_cast<uint32_t>(size);
  std::memcpy(target, &value, std::min(size, sizeof value));
}

// Fills `size` bytes that hold nothing yet. A newer caller's further fields become zero.
template <typename Struct>
void fill_struct(Struct* target, size_t size, Struct defaults) {
  if (target == nullptr) refuse("the struct to fill is NULL");
  defaults.struct_size = size > UINT32_MAX ? 0 : static_cast<uint32_t>(size);
  checked_size(&defaults, FirstSize<Struct>::value, "the struct to fill");
  std::memset(target, 0, size);
  std::memcpy(target, &defaults, std::min(size, sizeof defaults));
}

// The elements lie `struct_size` bytes apart.
template <typename Struct>
std::vector<Struct> read_structs(const Struct* first, int32_t count, int64_t limit,
                                 const char* what) {
  check_array(first, count, limit, what);
  std::vector<Struct> values;
  const auto* next = reinterpret_cast<const std::byte*>(first);
  for (int32_t index = 0; index < count; ++index) {
    values.push_back(read_struct(reinterpret_cast<const Struct*>(next), what));
    if (values.back().struct_size != values.front().struct_size) {
      refuse(what, ": element ", index, " has another struct_size than the first");
    }
    next += values.front().struct_size;
  }
  return values;
}

}  // namespace muon

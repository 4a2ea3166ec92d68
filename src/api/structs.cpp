#include "src/api/structs.hpp"

#include <span>

namespace muon {

size_t checked_size(const void* given, size_t first_size, const char* what) {
  // No struct will ever be longer, so a larger size is an uninitialised one.
  constexpr uint32_t kMaxStructSize = 4096;
  if (given == nullptr) refuse(what, " is NULL");
  uint32_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size < first_size || size > kMaxStructSize || size % 8 != 0) {
    refuse(what, ": struct_size is ", size,
           ", which is not the struct's size; fill the struct with its _init function");
  }
  return size;
}

void check_tail(const void* given, size_t size, size_t known, const char* what) {
  const std::span tail =
      std::span(static_cast<const std::byte*>(given), size).subspan(std::min(known, size));
  if (std::ranges::any_of(tail, [](std::byte value) { return value != std::byte{}; })) {
    refuse(what,
           ": it sets a field that this version of the library does not know; upgrade libmuon");
  }
}

}  // namespace muon

#include "src/api/input.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

namespace muon {

void check_array(const void* data, int64_t count, int64_t limit, const char* what) {
  if (count < 0 || count > limit)
    refuse(what, ": the count is ", count, "; it must be 0 to ", limit);
  if (data == nullptr && count > 0) refuse(what, " is NULL, but its count is ", count);
}

std::string read_name(const char* name, const char* what) {
  if (name == nullptr || *name == '\0') refuse(what, " is ", name == nullptr ? "NULL" : "empty");
  const std::string_view text(name, strnlen(name, MUON_MAX_NAME + 1));
  if (text.size() > MUON_MAX_NAME)
    refuse(what, " is longer than ", int32_t{MUON_MAX_NAME}, " bytes");
  if (!is_utf8(text)) refuse(what, " is not UTF-8");
  return std::string(text);
}

std::vector<std::string> read_names(const char* const* names, int32_t count, int64_t limit,
                                    const char* what) {
  std::vector<std::string> texts;
  for (const char* name : read_array(names, count, limit, what)) {
    texts.push_back(read_name(name, concat(what, "[", texts.size(), "]").c_str()));
  }
  return texts;
}

int32_t read_choice(int32_t value, int32_t last, const char* what) {
  if (value < 0 || value > last) refuse("unknown ", what, " ", value);
  return value;
}

int32_t read_flags(int32_t flags, int32_t known) {
  if ((flags & ~known) != 0) refuse("unknown flags ", flags & ~known);
  return flags;
}

int32_t read_index(int32_t index, int32_t count, const char* what) {
  if (index < 0 || index >= count) refuse(what, " ", index, " is out of range: there are ", count);
  return index;
}

Dtype read_dtype(muon_dtype dtype, Dtype fallback, const char* what) {
  return read_choice(dtype, MUON_DTYPE_F16, what) == MUON_DTYPE_DEFAULT ? fallback
                                                                        : static_cast<Dtype>(dtype);
}

double read_amount(double value, const char* what) {
  // Kernels compute in fp32, where anything larger is infinite.
  const bool usable = value >= 0 && value <= std::numeric_limits<float>::max();
  if (!usable) refuse(what, " is ", value, "; it must be finite and not negative");
  return value;
}

int64_t read_amount(int64_t value, const char* what) {
  if (value < 0) refuse(what, " is ", value, "; it must not be negative");
  return value;
}

std::chrono::milliseconds read_timeout(int64_t timeout_ms) {
  return std::min<std::chrono::milliseconds>(
      std::chrono::milliseconds(read_amount(timeout_ms, "timeout_ms")), std::chrono::years(1));
}

}  // namespace muon

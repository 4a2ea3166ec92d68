// The checksum of the format: XXH64.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace muon::checkpoint {

static_assert(std::endian::native == std::endian::little, "the files are little-endian");

uint64_t checksum(std::span<const std::byte> bytes, uint64_t seed = 0);

inline uint64_t checksum(std::string_view text) { return checksum(std::as_bytes(std::span(text))); }

inline constexpr size_t kHexDigits = 16;

// As 16 lower-case digits.
std::string to_hex(uint64_t value);
bool is_hex(std::string_view text);

}  // namespace muon::checkpoint

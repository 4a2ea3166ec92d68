#include "src/checkpoint/checksum.hpp"

#include <cstring>

namespace muon::checkpoint {
namespace {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87ULL;
constexpr uint64_t kPrime2 = 0xC2B2AE3D27D4EB4FULL;
constexpr uint64_t kPrime3 = 0x165667B19E3779F9ULL;
constexpr uint64_t kPrime4 = 0x85EBCA77C2B2AE63ULL;
constexpr uint64_t kPrime5 = 0x27D4EB2F165667C5ULL;
constexpr std::string_view kDigits = "0123456789abcdef";

template <typename Word>
uint64_t take(std::span<const std::byte>& bytes) {
  Word word = 0;
  std::memcpy(&word, bytes.data(), sizeof word);
  bytes = bytes.subspan(sizeof word);
  return word;
}

uint64_t absorb(uint64_t lane, uint64_t word) {
  return std::rotl(lane + word * kPrime2, 31) * kPrime1;
}

// Consumes all whole stripes of 32 bytes.
uint64_t absorb_stripes(std::span<const std::byte>& bytes, uint64_t seed) {
  uint64_t first = seed + kPrime1 + kPrime2;
  uint64_t second = seed + kPrime2;
  uint64_t third = seed;
  uint64_t fourth = seed - kPrime1;
  std::span<const std::byte> rest = bytes;
  while (rest.size() >= 32) {
    first = absorb(first, take<uint64_t>(rest));
    second = absorb(second, take<uint64_t>(rest));
    third = absorb(third, take<uint64_t>(rest));
    fourth = absorb(fourth, take<uint64_t>(rest));
  }
  bytes = rest;
  uint64_t sum =
      std::rotl(first, 1) + std::rotl(second, 7) + std::rotl(third, 12) + std::rotl(fourth, 18);
  for (const uint64_t lane : {first, second, third, fourth}) {
    sum = (sum ^ absorb(0, lane)) * kPrime1 + kPrime4;
  }
  return sum;
}

}  // namespace

uint64_t checksum(std::span<const std::byte> bytes, uint64_t seed) {
  uint64_t sum = bytes.size();
  sum += bytes.size() >= 32 ? absorb_stripes(bytes, seed) : seed + kPrime5;
  while (bytes.size() >= 8) {
    sum = std::rotl(sum ^ absorb(0, take<uint64_t>(bytes)), 27) * kPrime1 + kPrime4;
  }
  if (bytes.size() >= 4) {
    sum = std::rotl(sum ^ (take<uint32_t>(bytes) * kPrime1), 23) * kPrime2 + kPrime3;
  }
  while (!bytes.empty()) sum = std::rotl(sum ^ (take<uint8_t>(bytes) * kPrime5), 11) * kPrime1;
  sum = (sum ^ (sum >> 33U)) * kPrime2;
  sum = (sum ^ (sum >> 29U)) * kPrime3;
  return sum ^ (sum >> 32U);
}

std::string to_hex(uint64_t value) {
  std::string text(kHexDigits, '0');
  for (size_t i = kHexDigits; i-- > 0; value /= 16) text[i] = kDigits[value % 16];
  return text;
}

bool is_hex(std::string_view text) {
  return text.size() == kHexDigits && text.find_first_not_of(kDigits) == std::string_view::npos;
}

}  // namespace muon::checkpoint

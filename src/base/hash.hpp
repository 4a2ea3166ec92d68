// A 64-bit fingerprint that is the same in every process, by which ranks compare descriptions.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <ranges>

namespace muon {

class Hash {
 public:
  template <typename... Values>
  Hash& add(const Values&... values) {
    (mix(values), ...);
    return *this;
  }

  [[nodiscard]] uint64_t value() const { return state_; }

 private:
  template <std::integral Integer>
  void mix(Integer value) {
    state_ = (state_ ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15ULL;
    state_ = (state_ ^ (state_ >> 29U)) * 0xBF58476D1CE4E5B9ULL;
    state_ ^= state_ >> 32U;
  }

  // Adding zero makes -0.0 hash as 0.0.
  void mix(double value) { mix(std::bit_cast<uint64_t>(value + 0.0)); }

  template <std::ranges::sized_range Range>
  void mix(const Range& range) {
    mix(std::ranges::size(range));
    for (const auto& value : range) mix(value);
  }

  uint64_t state_ = 0x243F6A8885A308D3ULL;
};

}  // namespace muon

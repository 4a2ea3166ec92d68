#include "src/transports/common/reduce.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

namespace muon {
namespace {

// Elements whose running totals stay in the first-level cache.
constexpr int64_t kBlock = 1024;

template <typename Number>
struct Plain {
  using Stored = Number;
  static Number widen(Number value) { return value; }
  static Number narrow(Number value) { return value; }
};

template <float (*kWiden)(uint16_t), uint16_t (*kNarrow)(float)>
struct Half {
  using Stored = uint16_t;
  static float widen(uint16_t bits) { return kWiden(bits); }
  static uint16_t narrow(float value) { return kNarrow(value); }
};

template <typename Format, typename Combine>
void fold(std::span<const std::byte* const> sources, std::byte* target, int64_t count,
          Combine combine) {
  using Stored = typename Format::Stored;
  std::array<decltype(Format::widen({})), kBlock> totals;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int64_t length = std::min(kBlock, count - begin);
    const Stored* first = reinterpret_cast<const Stored*>(sources.front()) + begin;
    for (int64_t i = 0; i < length; ++i) totals[i] = Format::widen(first[i]);
    for (const std::byte* source : sources.subspan(1)) {
      const Stored* next = reinterpret_cast<const Stored*>(source) + begin;
      for (int64_t i = 0; i < length; ++i) totals[i] = combine(totals[i], Format::widen(next[i]));
    }
    Stored* result = reinterpret_cast<Stored*>(target) + begin;
    for (int64_t i = 0; i < length; ++i) result[i] = Format::narrow(totals[i]);
  }
}

template <typename Format>
void reduce_as(std::span<const std::byte* const> sources, std::byte* target, int64_t count,
               Reduction reduction) {
  if (reduction == Reduction::kSum) {
    fold<Format>(sources, target, count, std::plus<>());
  } else {
    fold<Format>(sources, target, count, [](auto best, auto next) {
      return next > best || std::isnan(next) ? next : best;
    });
  }
}

}  // namespace

void reduce_in_order(std::span<const std::byte* const> sources, std::byte* target, int64_t count,
                     Dtype dtype, Reduction reduction) {
  switch (dtype) {
    case Dtype::kF32:
      return reduce_as<Plain<float>>(sources, target, count, reduction);
    case Dtype::kF64:
      return reduce_as<Plain<double>>(sources, target, count, reduction);
    case Dtype::kBf16:
      return reduce_as<Half<from_bf16, to_bf16>>(sources, target, count, reduction);
    case Dtype::kF16:
      return reduce_as<Half<from_f16, to_f16>>(sources, target, count, reduction);
  }
}

}  // namespace muon

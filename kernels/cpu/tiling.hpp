// Cuts a route into blocks that fit the first cache level.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "kernels/common/route.hpp"
#include "kernels/cpu/block.hpp"

namespace muon::cpu {

// Where one block lies in its route.
struct BlockPlace {
  int64_t index[kRouteDims] = {};
  int across = 0;  // The dimension along which its rows lie. Its columns lie along the last.
  int64_t rows = 0;
  int64_t columns = 0;

  [[nodiscard]] int64_t size() const { return rows * columns; }
  [[nodiscard]] int64_t offset_in(const Walk& walk) const;
  [[nodiscard]] Block in(const TensorRef& tensor, const Walk& walk) const;
};

class Tiling {
 public:
  // If one of `walks` is transposed, blocks are made tall enough to use its whole cache lines.
  Tiling(const int64_t (&extent)[kRouteDims], std::initializer_list<const Walk*> walks);

  [[nodiscard]] int64_t num_blocks() const;
  [[nodiscard]] int64_t block_size() const { return step_[across_] * step_[kRouteDims - 1]; }
  [[nodiscard]] BlockPlace place_of(int64_t block) const;

 private:
  int64_t extent_[kRouteDims] = {};
  int64_t step_[kRouteDims] = {};
  int64_t count_[kRouteDims] = {};
  int across_ = kRouteDims - 2;
};

}  // namespace muon::cpu

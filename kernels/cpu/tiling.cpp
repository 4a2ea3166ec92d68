#include "kernels/cpu/tiling.hpp"

#include <algorithm>
#include <cstdlib>

#include "src/base/numbers.hpp"

namespace muon::cpu {
namespace {

constexpr int kLast = kRouteDims - 1;
constexpr int64_t kTransposedColumns = 32;
// A row this long is a block of its own, so that floats need no copy even if rows have gaps.
constexpr int64_t kLongRow = 256;

// The dimension in which the walk takes its shortest steps.
int densest_dimension(const int64_t (&extent)[kRouteDims], const Walk& walk) {
  int densest = kLast;
  for (int dim = 0; dim < kLast; ++dim) {
    const int64_t stride = std::abs(walk.stride[dim]);
    if (extent[dim] > 1 && stride != 0 && stride < std::abs(walk.stride[densest])) densest = dim;
  }
  return densest;
}

}  // namespace

int64_t BlockPlace::offset_in(const Walk& walk) const {
  int64_t offset = walk.offset;
  for (int dim = 0; dim < kRouteDims; ++dim) offset += index[dim] * walk.stride[dim];
  return offset;
}

Block BlockPlace::in(const TensorRef& tensor, const Walk& walk) const {
  return {tensor.data != nullptr ? element_at(tensor.data, tensor.dtype, offset_in(walk)) : nullptr,
          tensor.dtype,
          rows,
          columns,
          walk.stride[across],
          walk.stride[kLast]};
}

Tiling::Tiling(const int64_t (&extent)[kRouteDims], std::initializer_list<const Walk*> walks) {
  bool transposed = false;
  for (const Walk* walk : walks) {
    const int densest = densest_dimension(extent, *walk);
    if (densest == kLast) continue;
    across_ = densest;
    transposed = true;
  }
  std::fill_n(step_, kRouteDims, 1);
  step_[kLast] = std::min(extent[kLast], transposed ? kTransposedColumns : kMaxBlockSize);
  if (step_[kLast] < kLongRow) {
    step_[across_] = std::min(extent[across_], kMaxBlockSize / step_[kLast]);
  }
  for (int dim = 0; dim < kRouteDims; ++dim) {
    extent_[dim] = extent[dim];
    count_[dim] = ceil_div(extent[dim], step_[dim]);
  }
}

int64_t Tiling::num_blocks() const { return count_[0] * count_[1] * count_[2] * count_[3]; }

BlockPlace Tiling::place_of(int64_t block) const {
  BlockPlace place;
  for (int dim = kLast; dim >= 0 && block > 0; --dim) {
    place.index[dim] = block % count_[dim] * step_[dim];
    block /= count_[dim];
  }
  place.across = across_;
  place.rows = std::min(step_[across_], extent_[across_] - place.index[across_]);
  place.columns = std::min(step_[kLast], extent_[kLast] - place.index[kLast]);
  return place;
}

}  // namespace muon::cpu

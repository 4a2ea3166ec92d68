// The products of Newton-Schulz, batched over the lanes of padded row-major registers.
#pragma once

#include <array>

#include "src/devices/cuda/blas.hpp"
#include "src/devices/cuda/sequence.hpp"

namespace muon::cuda {

// target = alpha left op(right) + beta addend, where `left` has `n` rows and `depth` columns.
struct Product {
  Matrices target;
  Matrices left;
  Matrices right;
  const std::byte* addend = nullptr;  // Laid out as the target; or null.
  int64_t n = 0;
  int64_t depth = 0;
  int64_t lanes = 1;
  float alpha = 1;
  float beta = 0;
};

// A queue's means of multiplying. Its launches refer to it, and run on one stream at a time.
class Products {
 public:
  explicit Products(int gpu);

  // With `right` as it is, of `columns` columns.
  Launch general(const Product& product, int64_t columns);

  // With `right` transposed, for a result that is known to be symmetric.
  Launch symmetric(const Product& product);

  // Joined to the compute stream after each product, unless a launch has failed.
  [[nodiscard]] cudaStream_t side_stream() const { return side_.get(); }

 private:
  [[nodiscard]] int64_t panel_height(int64_t n) const;

  int64_t forced_panels_;
  Blas blas_;
  std::array<DeviceMemory, 2> workspaces_;
  OwnedStream side_;
  Event event_;
};

}  // namespace muon::cuda

// Moving elements between the caller's strided memory, on any device, and dense host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernels/common/dtype.hpp"
#include "src/checkpoint/region.hpp"

namespace muon::checkpoint {

// Where a region's elements are: the first one, and a stride of any sign for each dimension.
struct Block {
  std::byte* data = nullptr;
  Index strides;
};

// A blocking copy to or from device memory. Empty if the host can address the blocks.
using DeviceCopy = std::function<void(void* target, const void* source, int64_t bytes)>;

// No extent may be zero.
class Transfer {
 public:
  explicit Transfer(DeviceCopy copy) : copy_(std::move(copy)) {}

  // The block's elements in row-major order, valid until the next call.
  std::span<const std::byte> read(const Block& block, const Index& extent, Dtype dtype);
  // Allocates now what writing this block will need.
  void reserve(const Block& block, const Index& extent, Dtype dtype);
  // The reverse of read(). Memory between the block's elements keeps its value.
  void write(const Block& block, const Index& extent, Dtype dtype, const std::byte* dense);

 private:
  DeviceCopy copy_;
  // A copy of device memory, from a block's lowest address to its highest.
  std::vector<std::byte> mirror_;
  std::vector<std::byte> dense_;
};

// Rounds `count` elements to another type. Refuses a finite value that would become infinite.
void convert(std::byte* target, Dtype target_dtype, const std::byte* source, Dtype source_dtype,
             int64_t count);

}  // namespace muon::checkpoint

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace muon {

// Scratch memory that only grows, so that a steady state allocates nothing.
class HostBuffer {
 public:
  // At least `bytes`, holding anything.
  std::byte* reserve(int64_t bytes) {
    if (bytes > capacity_) {
      data_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
      capacity_ = bytes;
    }
    return data_.get();
  }

  // Gives up the memory without freeing it.
  std::byte* release() noexcept {
    capacity_ = 0;
    return data_.release();
  }

 private:
  std::unique_ptr<std::byte[]> data_;
  int64_t capacity_ = 0;
};

}  // namespace muon

// The ends of a queue's runs. What they need is pooled, so that a steady-state step allocates
// nothing.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "src/devices/cuda/runtime.hpp"
#include "src/runtime/device.hpp"

namespace muon::cuda {

// The events that time one run.
class Stopwatch {
 public:
  explicit Stopwatch(int gpu) : gpu_(gpu) {}

  // Forgets the run before.
  void reset();
  // Marks the run's origin, which everything in the run must follow.
  void start(cudaStream_t stream) { mark(stream); }
  void begin(int32_t operation, cudaStream_t stream);
  void end(cudaStream_t stream) { mark(stream); }
  // Once the run is over.
  [[nodiscard]] std::vector<Span> spans() const;

 private:
  void mark(cudaStream_t stream);

  int gpu_;
  std::vector<Event> events_;
  size_t marks_ = 0;
  std::vector<int32_t> operations_;
};

// What one run reports through.
struct Receipt {
  Event done;
  std::shared_ptr<std::byte> buffer;  // Pinned.
  int64_t capacity = 0;
  int64_t bytes = 0;
  Stopwatch stopwatch;
};

// A receipt comes back when its completion is dropped, even if its run is not over: the next run to
// use it follows that one on the device.
class ReceiptPool : public std::enable_shared_from_this<ReceiptPool> {
 public:
  explicit ReceiptPool(int gpu) : gpu_(gpu) {}

  std::shared_ptr<Receipt> take();
  // Gives the receipt a buffer of at least `bytes`.
  void reserve(Receipt& receipt, int64_t bytes);

 private:
  int gpu_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Receipt>> free_;
  size_t total_ = 0;
  // Buffers are cut from one block, because pinning memory is slow and may wait for the device.
  std::shared_ptr<std::byte> block_;
  int64_t block_bytes_ = 0;
  int64_t block_used_ = 0;
};

// A run that ends when `receipt->done` is reached. Without a receipt, it is over already.
std::shared_ptr<Completion> completion_of(int gpu, std::shared_ptr<Receipt> receipt,
                                          std::shared_ptr<Failure> failure);

}  // namespace muon::cuda

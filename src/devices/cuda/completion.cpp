#include "src/devices/cuda/completion.hpp"

#include <algorithm>

#include "src/base/numbers.hpp"

namespace muon::cuda {
namespace {

// How many unread runs the host can be ahead by before the pool must grow.
constexpr size_t kFirstReceipts = 32;
constexpr int64_t kBlockBytes = int64_t{16} << 20;

class CudaCompletion final : public Completion {
 public:
  CudaCompletion(int gpu, std::shared_ptr<Receipt> receipt, std::shared_ptr<Failure> failure)
      : gpu_(gpu), receipt_(std::move(receipt)), failure_(std::move(failure)) {}

  bool wait_for(std::chrono::milliseconds timeout) override {
    if (!receipt_ || over_) return true;
    try {
      const OnGpu scope(gpu_);
      const Backoff backoff;
      while (!is_done(cudaEventQuery(receipt_->done.get()), "the queued work")) {
        if (backoff.waited() >= timeout) return false;
        backoff.pause();
      }
    } catch (...) {
      // A fault on the device ends all of its context's work.
      failure_->raise_current();
    }
    over_ = true;
    return true;
  }

  [[nodiscard]] std::span<const std::byte> result() const override {
    if (!receipt_) return {};
    return {receipt_->buffer.get(), static_cast<size_t>(receipt_->bytes)};
  }

  [[nodiscard]] std::vector<Span> spans() override {
    if (!receipt_ || failure_->raised()) return {};
    const OnGpu scope(gpu_);
    return receipt_->stopwatch.spans();
  }

 private:
  int gpu_;
  std::shared_ptr<Receipt> receipt_;
  std::shared_ptr<Failure> failure_;
  std::atomic<bool> over_ = false;
};

}  // namespace

void Stopwatch::reset() {
  marks_ = 0;
  operations_.clear();
}

void Stopwatch::begin(int32_t operation, cudaStream_t stream) {
  operations_.push_back(operation);
  mark(stream);
}

void Stopwatch::mark(cudaStream_t stream) {
  if (marks_ == events_.size()) events_.push_back(create_event(gpu_, true));
  check(cudaEventRecord(events_[marks_++].get(), stream), "cudaEventRecord");
}

std::vector<Span> Stopwatch::spans() const {
  const auto seconds_at = [this](size_t mark) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events_[0].get(), events_[mark].get()),
          "cudaEventElapsedTime");
    return milliseconds * 1e-3;
  };
  std::vector<Span> spans;
  spans.reserve(operations_.size());
  for (size_t i = 0; i < operations_.size(); ++i) {
    spans.push_back({operations_[i], seconds_at(2 * i + 1), seconds_at(2 * i + 2)});
  }
  return spans;
}

std::shared_ptr<Receipt> ReceiptPool::take() {
  std::unique_ptr<Receipt> receipt;
  {
    const std::scoped_lock lock(mutex_);
    if (free_.empty()) {
      const size_t total = std::max(kFirstReceipts, 2 * total_);
      // With room for them all, giving one back cannot fail.
      free_.reserve(total);
      for (; total_ < total; ++total_) {
        free_.push_back(std::make_unique<Receipt>(
            Receipt{.done = create_event(gpu_), .stopwatch = Stopwatch(gpu_)}));
      }
    }
    receipt = std::move(free_.back());
    free_.pop_back();
  }
  receipt->bytes = 0;
  receipt->stopwatch.reset();
  return {receipt.release(), [pool = shared_from_this()](Receipt* returned) {
            const std::scoped_lock lock(pool->mutex_);
            pool->free_.emplace_back(returned);
          }};
}

void ReceiptPool::reserve(Receipt& receipt, int64_t bytes) {
  if (bytes <= receipt.capacity) return;
  bytes = round_up(bytes, 64);
  if (block_used_ + bytes > block_bytes_) {
    const int64_t count = std::clamp<int64_t>(kBlockBytes / bytes, 2, kFirstReceipts);
    block_ = [&] {
      auto memory = std::make_shared<PinnedMemory>(allocate_pinned(gpu_, count * bytes));
      return std::shared_ptr<std::byte>(memory, memory->get());
    }();
    block_bytes_ = count * bytes;
    block_used_ = 0;
  }
  receipt.buffer = {block_, block_.get() + block_used_};
  receipt.capacity = bytes;
  block_used_ += bytes;
}

std::shared_ptr<Completion> completion_of(int gpu, std::shared_ptr<Receipt> receipt,
                                          std::shared_ptr<Failure> failure) {
  return std::make_shared<CudaCompletion>(gpu, std::move(receipt), std::move(failure));
}

}  // namespace muon::cuda

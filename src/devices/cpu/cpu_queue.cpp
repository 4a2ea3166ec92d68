#include "src/devices/cpu/cpu_queue.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "src/devices/cpu/cpu_kernel.hpp"
#include "src/devices/cpu/thread.hpp"

namespace muon::cpu {

class CpuCompletion final : public Completion {
 public:
  bool wait_for(std::chrono::milliseconds timeout) override {
    // A longer time would overflow the clock's nanoseconds.
    constexpr std::chrono::milliseconds kLongest = std::chrono::years(100);
    std::unique_lock lock(mutex_);
    if (timeout.count() <= 0) return over_;
    return ended_.wait_for(lock, std::min(timeout, kLongest), [this] { return over_; });
  }

  [[nodiscard]] std::span<const std::byte> result() const override { return result_; }

  [[nodiscard]] std::vector<Span> spans() override {
    const std::scoped_lock lock(mutex_);
    return spans_;
  }

  [[nodiscard]] double now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - origin_).count();
  }

  // Makes room on the caller's thread, so that a stream's thread never allocates.
  void expect_span() {
    const std::scoped_lock lock(mutex_);
    if (++expected_spans_ > spans_.capacity()) spans_.reserve(2 * expected_spans_ + 62);
  }

  void add(const Span& span) {
    const std::scoped_lock lock(mutex_);
    spans_.push_back(span);
  }

  void expect_result(std::span<const std::byte> source) {
    result_.resize(source.size());
    source_ = source;
  }

  void end() {
    std::ranges::copy(source_, result_.begin());
    {
      const std::scoped_lock lock(mutex_);
      over_ = true;
    }
    ended_.notify_all();
  }

 private:
  std::chrono::steady_clock::time_point origin_ = std::chrono::steady_clock::now();
  std::span<const std::byte> source_;
  std::vector<std::byte> result_;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::vector<Span> spans_;
  size_t expected_spans_ = 0;
  bool over_ = false;
};

CpuQueue::CpuQueue(const Kernels& kernels, Parallel& parallel, std::shared_ptr<Failure> failure)
    : kernels_(kernels),
      parallel_(parallel),
      failure_(failure ? std::move(failure) : std::make_shared<Failure>()) {
  constexpr std::array<const char*, kNumStreams> kNames{"muon-compute", "muon-transfer"};
  try {
    for (size_t stream = 0; stream < kNumStreams; ++stream) {
      workers_[stream].thread = start_thread(kNames[stream], [this, stream] { serve(stream); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

CpuQueue::~CpuQueue() {
  CpuQueue::drain();
  stop();
}

void CpuQueue::stop() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  for (Worker& worker : workers_) {
    worker.signal.notify_one();
    if (worker.thread.joinable()) worker.thread.join();
  }
}

std::unique_ptr<Kernel> CpuQueue::prepare(const Work& work, const Memory& memory) {
  return prepare_kernel(work, memory);
}

// Reading the clock costs so little that every run is timed.
void CpuQueue::start(int32_t num_events, bool /*timed*/) {
  events_.assign(num_events, {});
  run_ = std::make_shared<CpuCompletion>();
  for (Worker& worker : workers_) worker.after = queued_;
}

void CpuQueue::upload(Stream stream, std::byte* target, std::span<const std::byte> bytes) {
  Command command{.upload_target = target};
  {
    const std::scoped_lock lock(mutex_);
    command.upload.swap(spare_upload_);
  }
  command.upload.assign(bytes.begin(), bytes.end());
  push(stream, std::move(command));
}

void CpuQueue::launch(Stream stream, Kernel& kernel, Label label) {
  run_->expect_span();
  push(stream, {.kernel = &static_cast<CpuKernel&>(kernel), .operation = label.operation});
}

void CpuQueue::communicate(Stream stream, const std::function<void(void*)>& call, Label label) {
  run_->expect_span();
  push(stream, {.call = &call, .operation = label.operation});
}

void CpuQueue::record(Stream stream, int32_t event) {
  const auto index = static_cast<size_t>(stream);
  Progress& progress = events_.at(event);
  progress = workers_[index].after;
  progress[index] = queued_[index];
}

void CpuQueue::wait(Stream stream, int32_t event) {
  Progress& after = workers_[static_cast<size_t>(stream)].after;
  for (size_t other = 0; other < kNumStreams; ++other) {
    after[other] = std::max(after[other], events_.at(event)[other]);
  }
}

std::shared_ptr<Completion> CpuQueue::finish(void* /*caller*/, std::span<const std::byte> result) {
  run_->expect_result(result);
  workers_[static_cast<size_t>(Stream::kCompute)].after = queued_;
  push(Stream::kCompute, {.ends_run = true});
  return std::exchange(run_, nullptr);
}

void CpuQueue::drain() noexcept {
  std::unique_lock lock(mutex_);
  const Progress goal = queued_;
  progressed_.wait(lock, [&] { return reached(goal); });
}

void CpuQueue::push(Stream stream, Command command) {
  const auto index = static_cast<size_t>(stream);
  Worker& worker = workers_[index];
  command.after = worker.after;
  command.run = run_;
  {
    const std::scoped_lock lock(mutex_);
    worker.commands.push_back(std::move(command));
    ++queued_[index];
    if (!can_advance(worker)) return;
  }
  worker.signal.notify_one();
}

bool CpuQueue::reached(const Progress& progress) const {
  return std::ranges::equal(done_, progress, std::greater_equal{});
}

bool CpuQueue::can_advance(const Worker& worker) const {
  return !worker.commands.empty() && reached(worker.commands.front().after);
}

void CpuQueue::serve(size_t stream) {
  Worker& worker = workers_[stream];
  std::unique_lock lock(mutex_);
  while (true) {
    worker.signal.wait(lock, [&] { return stopping_ || can_advance(worker); });
    if (stopping_) return;
    Command command = std::move(worker.commands.front());
    worker.commands.pop_front();
    lock.unlock();
    execute(command);
    lock.lock();
    if (command.upload.capacity() > spare_upload_.capacity()) command.upload.swap(spare_upload_);
    ++done_[stream];
    for (Worker& other : workers_) {
      if (can_advance(other)) other.signal.notify_one();
    }
    progressed_.notify_all();
  }
}

void CpuQueue::execute(const Command& command) noexcept {
  if (command.ends_run) {
    command.run->end();
    return;
  }
  if (failure_->raised()) return;
  if (command.kernel == nullptr && command.call == nullptr) {
    std::ranges::copy(command.upload, command.upload_target);
    return;
  }
  const double begin = command.run->now();
  if (command.kernel != nullptr) {
    command.kernel->run(kernels_, parallel_);
  } else {
    try {
      (*command.call)(nullptr);
    } catch (...) {
      failure_->raise_current();
    }
    // A transport runs the host's code, which may leave the thread in any mode.
    reset_float_mode();
  }
  command.run->add({command.operation, begin, command.run->now()});
}

}  // namespace muon::cpu

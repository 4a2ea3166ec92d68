#include "src/devices/cpu/thread_pool.hpp"

#include <algorithm>
#include <chrono>

#include "src/devices/cpu/thread.hpp"

namespace muon::cpu {
namespace {

// About the longest task. Within a kernel, sleeping between products would cost more than waiting.
constexpr std::chrono::microseconds kSpinTime{500};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

struct ThreadPool::Job {
  Task task;
  int64_t count;
  int64_t seats;
  Job* parent;
  std::atomic<int64_t> next_index = 0;
  // The rest is guarded by the pool's mutex.
  int64_t seats_taken = 1;
  int64_t helpers = 0;
  Job* next = nullptr;
  std::condition_variable sharer_signal;

  [[nodiscard]] bool is_open() const { return seats_taken < seats && next_index.load() < count; }
};

thread_local ThreadPool::Job* ThreadPool::current_job_ = nullptr;

ThreadPool::~ThreadPool() { shrink(1); }

void ThreadPool::resize(int32_t num_threads) {
  const std::scoped_lock lock(resize_mutex_);
  const int32_t before = num_threads_.load();
  if (num_threads <= before) {
    shrink(num_threads);
    return;
  }
  workers_.reserve(num_threads - 1);
  num_threads_.store(num_threads);
  try {
    for (int32_t number = before; number < num_threads; ++number) {
      workers_.push_back(start_thread("muon-worker", [this, number] { work(number); }));
    }
  } catch (...) {
    shrink(before);
    throw;
  }
}

void ThreadPool::shrink(int32_t num_threads) {
  {
    const std::scoped_lock lock(mutex_);
    num_threads_.store(num_threads);
    ++changes_;
  }
  workers_signal_.notify_all();
  for (; std::ssize(workers_) >= num_threads; workers_.pop_back()) workers_.back().join();
}

void ThreadPool::work(int32_t number) {
  std::unique_lock lock(mutex_);
  while (number < num_threads_.load()) {
    if (!help(lock, nullptr)) await_change(lock, workers_signal_);
  }
}

void ThreadPool::share(int64_t count, int64_t seats, Task task) {
  Job job{.task = task, .count = count, .seats = seats, .parent = current_job_};
  std::unique_lock lock(mutex_);
  Job** link = &jobs_;
  while (*link != nullptr) link = &(*link)->next;
  *link = &job;
  ++changes_;
  lock.unlock();
  const int64_t wanted = std::min({count, seats, int64_t{num_threads()}}) - 1;
  for (int64_t woken = 0; woken < wanted; ++woken) workers_signal_.notify_one();
  if (job.parent != nullptr) job.parent->sharer_signal.notify_one();

  run_tasks(job, 0);

  lock.lock();
  for (link = &jobs_; *link != &job;) link = &(*link)->next;
  *link = job.next;
  while (job.helpers > 0) {
    if (!help(lock, &job)) await_change(lock, job.sharer_signal);
  }
}

bool ThreadPool::help(std::unique_lock<std::mutex>& lock, const Job* parent) {
  Job* job = jobs_;
  while (job != nullptr && !(job->is_open() && (parent == nullptr || job->parent == parent))) {
    job = job->next;
  }
  if (job == nullptr) return false;
  const int64_t seat = job->seats_taken++;
  ++job->helpers;
  lock.unlock();
  run_tasks(*job, seat);
  lock.lock();
  if (--job->helpers == 0) {
    ++changes_;
    job->sharer_signal.notify_one();
  }
  return true;
}

void ThreadPool::run_tasks(Job& job, int64_t seat) {
  Job* const outer = current_job_;
  current_job_ = &job;
  for (int64_t index = job.next_index++; index < job.count; index = job.next_index++) {
    job.task.call(job.task.body, index, seat);
  }
  current_job_ = outer;
}

void ThreadPool::await_change(std::unique_lock<std::mutex>& lock, std::condition_variable& signal) {
  const uint64_t seen = changes_.load();
  lock.unlock();
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (changes_.load() == seen && std::chrono::steady_clock::now() < deadline) relax();
  lock.lock();
  if (changes_.load() == seen) signal.wait(lock);
}

}  // namespace muon::cpu

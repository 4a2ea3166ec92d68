// The threads that help a device's streams with their kernels.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/cpu/parallel.hpp"

namespace muon::cpu {

// Whoever shares tasks works on them too, so n threads need n - 1 workers, and tasks get done even
// while every worker is busy elsewhere. All calls are thread-safe.
class ThreadPool final : public Parallel {
 public:
  ThreadPool() = default;
  ~ThreadPool() override;

  [[nodiscard]] int32_t num_threads() const override { return num_threads_.load(); }
  // Changes nothing if it fails.
  void resize(int32_t num_threads);

 private:
  struct Job;

  void share(int64_t count, int64_t seats, Task task) override;
  void work(int32_t number);
  void shrink(int32_t num_threads);
  // Works on an open job, if there is one: any, or only one that a task of `parent` shared.
  bool help(std::unique_lock<std::mutex>& lock, const Job* parent);
  static void run_tasks(Job& job, int64_t seat);
  void await_change(std::unique_lock<std::mutex>& lock, std::condition_variable& signal);

  // The job whose task this thread is running.
  static thread_local Job* current_job_;

  std::mutex resize_mutex_;
  std::vector<std::thread> workers_;
  std::atomic<int32_t> num_threads_ = 1;

  std::mutex mutex_;
  std::condition_variable workers_signal_;
  std::atomic<uint64_t> changes_ = 0;  // Written under `mutex_`.
  Job* jobs_ = nullptr;                // A list through the sharers' stacks, oldest first.
};

}  // namespace muon::cpu

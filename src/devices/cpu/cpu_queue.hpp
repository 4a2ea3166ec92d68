// Two streams, each a thread that works through a list of commands.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/cpu/isa.hpp"
#include "kernels/cpu/parallel.hpp"
#include "src/runtime/device.hpp"

namespace muon::cpu {

class CpuKernel;
class CpuCompletion;

class CpuQueue : public Queue {
 public:
  CpuQueue(const Kernels& kernels, Parallel& parallel, std::shared_ptr<Failure> failure);
  ~CpuQueue() override;

  std::unique_ptr<Kernel> prepare(const Work& work, const Memory& memory) override;
  void start(int32_t num_events, bool timed) override;
  void follow(void* /*caller*/) override {}
  void upload(Stream stream, std::byte* target, std::span<const std::byte> bytes) override;
  void launch(Stream stream, Kernel& kernel, Label label) override;
  void communicate(Stream stream, const std::function<void(void*)>& call, Label label) override;
  void record(Stream stream, int32_t event) override;
  void wait(Stream stream, int32_t event) override;
  std::shared_ptr<Completion> finish(void* caller, std::span<const std::byte> result) override;
  // Unlike the rest, it may be called from any thread.
  void drain() noexcept override;

 private:
  // For each stream, a number of its commands. An event is the point at which that many are done.
  using Progress = std::array<uint64_t, kNumStreams>;

  // One of a kernel, a call, an upload and the end of a run.
  struct Command {
    CpuKernel* kernel = nullptr;
    const std::function<void(void*)>* call = nullptr;
    std::byte* upload_target = nullptr;
    std::vector<std::byte> upload;
    bool ends_run = false;
    int32_t operation = 0;
    Progress after{};
    std::shared_ptr<CpuCompletion> run;
  };

  struct Worker {
    std::deque<Command> commands;
    std::condition_variable signal;
    std::thread thread;
    Progress after{};  // What its later commands wait for.
  };

  void push(Stream stream, Command command);
  void serve(size_t stream);
  void execute(const Command& command) noexcept;
  [[nodiscard]] bool reached(const Progress& progress) const;
  [[nodiscard]] bool can_advance(const Worker& worker) const;
  void stop() noexcept;

  const Kernels& kernels_;
  Parallel& parallel_;
  std::shared_ptr<Failure> failure_;
  std::shared_ptr<CpuCompletion> run_;
  std::vector<Progress> events_;

  std::mutex mutex_;
  std::condition_variable progressed_;
  std::array<Worker, kNumStreams> workers_;
  Progress queued_{};
  Progress done_{};
  std::vector<std::byte> spare_upload_;  // So that a steady step allocates no buffer.
  bool stopping_ = false;
};

}  // namespace muon::cpu

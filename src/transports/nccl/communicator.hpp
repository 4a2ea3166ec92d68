// A non-blocking NCCL communicator, and the watchdog thread that bounds its waits.
//
// A transfer whose peer is gone never ends, and the host may not be waiting for it. So each
// transfer is bracketed by two host functions, which run as the device reaches them, in a replayed
// graph too. Between them the watchdog keeps the deadline and polls for asynchronous errors. At
// other times it sleeps. It makes no CUDA call until the end, so it cannot disturb a capture.
//
// Only the watchdog aborts the communicator. ncclCommAbort first stops the kernels, but then waits
// for the device and for every graph that uses the communicator, which no caller can be made to do.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "src/base/log.hpp"
#include "src/devices/cuda/runtime.hpp"
#include "src/transports/nccl/api.hpp"

namespace muon::nccl {

inline constexpr int32_t kAnyPeer = -1;

struct Membership {
  int gpu = 0;
  int32_t rank = 0;
  std::vector<int32_t> root_ranks;  // Of each member.
  std::chrono::milliseconds timeout{};
  Log log;

  [[nodiscard]] int32_t size() const { return static_cast<int32_t>(root_ranks.size()); }
};

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  // Blocks until all members have joined. `parent` is null for the root.
  static std::shared_ptr<Communicator> join(const ncclUniqueId& id, Membership membership,
                                            const std::shared_ptr<Communicator>& parent);

  Communicator(Membership membership, std::shared_ptr<Communicator> parent);

  [[nodiscard]] const Membership& membership() const { return membership_; }

  // Queues the NCCL calls of `body` on `stream`, as one group. `peer` is the only other rank that
  // takes part, or kAnyPeer.
  void submit(cudaStream_t stream, int32_t peer, const std::function<void(ncclComm_t)>& body);

  // Copies `bytes` to the device, submits `body` on the copy, waits, and copies the result back.
  void submit_from_host(std::byte* data, int64_t bytes, int32_t peer,
                        const std::function<void(ncclComm_t, std::byte*, cudaStream_t)>& body);

  // Throws the error that ended the communicator, if one has.
  void check();

  // Ends this communicator and its subgroups, each with `error` unless it has one. Does not wait.
  // If `orderly`, each first lets its last sends reach the peers.
  void end_all(const Error& error, bool orderly) noexcept;

  // As end_all() in order, for this one alone. Then waits briefly for its resources to be freed.
  void close() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  // What the host function before a transfer is given.
  struct Marker {
    Communicator* owner;
    int32_t peer;
  };

  static void on_begin(void* marker);
  static void on_end(void* communicator);

  void connect(const ncclUniqueId& id);
  void start_group(int32_t peer, const std::function<void(ncclComm_t)>& body);
  void mark(cudaStream_t stream, cudaHostFn_t function, void* argument);
  void settle(const char* activity, int32_t peer);
  [[nodiscard]] Error timeout_error(const char* activity, int32_t peer) const;
  void rethrow();
  void end(const Error& error, bool orderly) noexcept;
  void fail_mesh() noexcept;
  [[noreturn]] void give_up();
  void poll_errors();
  void await_release() noexcept;
  void watch() noexcept;
  void release() noexcept;

  const Membership membership_;
  const std::shared_ptr<Communicator> parent_;
  std::vector<Marker> markers_;
  cuda::OwnedStream marker_stream_;
  cuda::Event marker_event_;
  std::thread watchdog_;

  const Error closed_{MUON_ERROR_ABORTED, "the channel was destroyed"};

  // Keeps each transfer between its own markers.
  std::mutex submits_;

  // NCCL allows one thread in a communicator at a time. The abort needs this lock, so it is never
  // held across a CUDA launch, which blocks when a stuck transfer has filled the driver's queue.
  std::mutex calls_;
  ncclComm_t comm_ = nullptr;
  std::atomic<bool> starting_ = false;

  std::mutex staging_;
  cuda::OwnedStream staging_stream_;
  cuda::DeviceMemory device_buffer_;
  cuda::PinnedMemory host_buffer_;
  int64_t staging_bytes_ = 0;

  // Host functions take this lock, so it is never held across a call to CUDA or NCCL.
  std::mutex state_;
  std::condition_variable changed_;
  std::vector<std::weak_ptr<Communicator>> children_;
  std::optional<Error> error_;
  int64_t running_ = 0;
  int32_t running_peer_ = kAnyPeer;
  Clock::time_point progress_;
  bool asleep_ = false;
  bool orderly_ = false;
  bool released_ = false;
};

}  // namespace muon::nccl

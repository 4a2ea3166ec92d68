// The simulated GPUs under all three mocks. One lock guards everything.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>

#include "tests/cuda/mocks/census.hpp"
#include "tests/cuda/mocks/mocks.hpp"

namespace mocks {

// A vector clock, with an entry for each stream.
using Clock = std::vector<uint32_t>;

// An operation on a stream. `run` returns false while it must wait for another rank.
struct Node {
  std::string name;
  std::function<bool()> run;
  bool eager = false;  // Needs no SM: it runs as soon as it can.
  int gpu = 0;
  size_t lane = 0;  // Its stream's entry in clocks.
  Clock clock;
  std::vector<std::shared_ptr<Node>> after;  // Kept in captures only.
  std::vector<std::shared_ptr<Node>> dependents;
  int unmet = 0;
  bool done = false;
  int64_t end_time = 0;
};

using Nodes = std::vector<std::shared_ptr<Node>>;

struct Capture {
  cudaStream_t origin = nullptr;
  Nodes nodes;
  bool spoiled = false;
  bool strict = false;  // In global mode: unsafe calls of any thread that is not relaxed spoil it.
  std::vector<std::shared_ptr<void>> retained;
};

}  // namespace mocks

struct CUstream_st {
  int gpu = 0;
  size_t lane = 0;
  bool blocking = false;  // While it captures, the default stream cannot be used.
  mocks::Nodes tail;      // What its next operation follows.
  std::shared_ptr<mocks::Capture> capture;
  mocks::Nodes captured_tail;
};

namespace mocks {

struct Allocation {
  size_t bytes = 0;
  int gpu = -1;  // -1: pinned host memory.
  // For every two bytes, who last wrote them, and the last readers on two streams.
  struct Cell {
    uint32_t writer = 0;
    uint32_t readers[2] = {};
  };
  std::vector<Cell> cells;
};

class Machine {
 public:
  using Lock = std::unique_lock<std::mutex>;

  static Machine& get();
  static Lock lock() { return Lock(get().mutex_); }

  // The calling thread's context: a GPU, or -1.
  static int& context();
  static int current_gpu();

  void violate(const std::string& rule);
  // Counts a call that can fail, and says whether it is to.
  bool fails() { return count_down(failure_in); }
  // Whether this call brought it to zero.
  static bool count_down(int64_t& left) {
    if (left == 0) return false;
    return --left == 0;
  }
  void created();
  void released() { --counters.live; }

  size_t take_lane();
  void free_lane(size_t lane) { free_lanes_.push_back(lane); }
  // A blocking stream of the current GPU that is capturing, which makes the default one unusable.
  [[nodiscard]] cudaStream_t blocking_capturer() const;
  // Those of the current GPU that are under way, once for each of their streams.
  [[nodiscard]] std::vector<Capture*> captures() const;
  // Counts a call for synchronize_in_capture().
  void begin_call();
  // The stream behind a handle, where null is the current GPU's default stream; or null.
  cudaStream_t resolve(cudaStream_t stream);

  // Queues on the stream, or adds to its capture. False if the stream cannot take it.
  bool enqueue(cudaStream_t stream, const std::string& name, std::function<bool()> run,
               bool eager = false);
  void schedule(const std::shared_ptr<Node>& node, const Nodes& after);

  // Runs operations until the targets are done, or none can run. Returns whether they are.
  bool advance(const Nodes& targets);
  // As a query does: the device gets on only while the thread keeps asking.
  bool poll(const Nodes& targets);
  void wait(Lock& lock, const Nodes& targets);
  [[nodiscard]] Nodes unfinished(int gpu) const;

  // The allocation that holds `address`, and the offset in it; or null.
  std::pair<Allocation*, size_t> find(const void* address);
  // The piece of physical memory that holds `address`; or null.
  std::pair<const std::byte*, size_t> mapping_of(const void* address);
  // Starts a new actor of the running operation: one that may run at the same time as its others.
  void next_actor();
  // Checks and notes an access of the running actor. Throws Stray if it is out of bounds.
  void access(const void* address, size_t bytes, bool writes);
  struct Stray {};

  void forget_cached_allocation() { cached_ = {}; }

  Counters counters;
  Census* census = nullptr;
  std::map<int, Traffic> traffic;
  uint32_t contexts = 0;
  std::vector<std::string> violations;
  int64_t failure_in = 0;
  int64_t dropped_wait_in = 0;
  int64_t synchronize_in = 0;
  int driver_version = CUDART_VERSION;
  int num_gpus = kNumGpus;
  int nccl_version = kNcclVersion;
  bool memory_full = false;
  size_t segment_bytes = 0;
  Unmet unmet = Unmet::kNone;
  bool unmet_by_status = false;
  bool faulty = false;
  int64_t queue_depth = INT64_MAX;
  std::set<uint32_t> slow_widths;
  int64_t network_epoch = 0;
  std::mt19937 random{1};
  std::map<const std::byte*, Allocation> allocations;
  std::set<cudaStream_t> streams;
  std::set<std::shared_ptr<Node>> pending;
  std::condition_variable changed;

 private:
  // Who made an access. It outlives its node, of which it keeps what the race check needs.
  struct Actor {
    uint64_t operation = 0;
    uint32_t lane = 0;
    uint32_t time = 0;
    const std::string* name = nullptr;
  };

  bool try_run(size_t ready_index);
  void run_eager_nodes();
  [[nodiscard]] bool precedes(uint32_t actor) const;
  void report_race(uint32_t actor, bool writes);

  std::mutex mutex_;
  Nodes ready_;
  Clock lane_times_;
  std::vector<size_t> free_lanes_;
  Clock host_clock_;
  std::map<int, cudaStream_t> default_streams_;
  std::set<std::string> names_;
  std::vector<Actor> actors_{{}};
  const Node* running_ = nullptr;
  uint64_t operations_ = 0;
  bool raced_ = false;
  std::pair<const std::byte*, Allocation*> cached_{};
};

}  // namespace mocks

// What a test can ask of the mocks of the CUDA runtime, cuBLASLt and NCCL.
//
// The mocks compute on the host. Streams are deferred: nothing runs until somebody waits, and
// then in a seeded random order that respects only the waits that were queued. Every access to
// device memory is checked for bounds, alignment and races. A broken rule is kept as a violation.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "cuda_runtime_api.h"

namespace mocks {

inline constexpr int kNumGpus = 8;
// So few that a persistent kernel's blocks each get several tiles.
inline constexpr int kNumSms = 4;
inline constexpr int kNcclVersion = 22705;

struct Counters {
  int64_t allocations = 0;   // Of memory, streams, events, graphs, descriptors and communicators.
  int64_t live = 0;          // Those not yet released.
  int64_t device_bytes = 0;  // All that cudaMalloc has given.
  int64_t waits = 0;         // Calls that block the host.
  int64_t launches = 0;
  int64_t sanitized_launches = 0;  // Of kernels that were compiled with AddressSanitizer.
  int64_t products = 0;
  int64_t product_flops = 0;
  int64_t hopper_launches = 0;
  int64_t graph_launches = 0;
  int64_t vector_bytes = 0;       // What kernels moved in 16-byte accesses.
  int64_t scalar_bytes = 0;       // And in those of 2 or 4 bytes.
  int64_t polls = 0;              // Of NCCL's asynchronous error.
  int64_t aborts = 0;             // Of NCCL's communicators.
  int64_t connections = 0;        // That NCCL has made.
  int64_t targeted_products = 0;  // Those whose algorithm was chosen for a stated number of SMs.
};

Counters counters();

// The bytes of NCCL's transfers that have run on one GPU, with collectives as a ring moves them.
struct Traffic {
  int64_t sent = 0;
  int64_t received = 0;

  bool operator==(const Traffic&) const = default;
};

// Since the last such call for that GPU.
Traffic take_traffic(int gpu);

struct Communicator {
  int size = 0;
  int max_blocks = 0;
  bool shares_parent = false;
  int64_t transfers = 0;  // Groups of calls.
};

// Those that NCCL has on a GPU, oldest first.
std::vector<Communicator> communicators(int gpu);

// The violations since the last such call.
std::vector<std::string> take_violations();

// A bit for each GPU that was made current since the last such call.
uint32_t take_contexts();

// The nth call from now on that can fail, fails; 0 turns that off. Returns whether the one asked
// for before has happened.
bool fail_call(int64_t nth);

// The nth cudaStreamWaitEvent from now on is dropped. Returns as fail_call() does.
bool drop_wait(int64_t nth);

// Just before the nth call from now on that is made on GPU 0 while it has a capture, another thread
// calls cudaDeviceSynchronize there, which invalidates the capture. Returns as fail_call() does.
bool synchronize_in_capture(int64_t nth);

// What the runtime says of the machine. A driver version of 0 is no driver.
void set_machine(int driver_version, int num_gpus);

// As 22902 for 2.29.2. The default is kNcclVersion.
void set_nccl_version(int version);

// While set, neither cudaMalloc nor NCCL finds memory.
void set_memory_full(bool full);

// Device memory is mapped in pieces of this size, as by an allocator of expandable segments; 0:
// whole.
void set_segment_bytes(size_t bytes);

// The requests for which cuBLASLt's heuristic finds no algorithm: each includes those before it.
enum class Unmet { kNone, kSmTarget, kSumsInFp32, kAll };

// It says so with an empty list, or else with CUBLAS_STATUS_NOT_SUPPORTED.
void set_heuristic(Unmet unmet, bool by_status = false);

// While set, every query and wait reports an illegal address.
void set_fault(bool faulty);

// At these widths of tile, the Hopper product takes longer than cuBLASLt.
void set_slow_widths(const std::set<uint32_t>& widths);

// With this many operations queued, cuStreamWriteValue32 blocks until its stream is done.
void set_queue_depth(int64_t operations);

// Makes each NCCL communicator that now exists report an asynchronous error.
void break_network();

// How many queued operations have not run.
int64_t pending();

}  // namespace mocks

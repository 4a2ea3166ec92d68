// Bytes counted in MPI's profiling interface, against the plan's. Start it on 16 ranks.
#include <atomic>
#include <string>

#include "tests/mpi/processes.hpp"

namespace {

// Of this process. The library gives MPI nothing but bytes.
std::atomic<int64_t> bytes_sent = 0;
std::atomic<int64_t> bytes_received = 0;
std::atomic<int64_t> bytes_gathered = 0;

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names.

int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm ranks,
              MPI_Request* request) {
  bytes_sent += count;
  return PMPI_Isend(data, count, type, peer, tag, ranks, request);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm ranks,
              MPI_Request* request) {
  bytes_received += count;
  return PMPI_Irecv(data, count, type, peer, tag, ranks, request);
}

// With equal parts, a ring, a tree and direct sends all move this much each way.
int MPI_Iallgather(const void* own, int own_count, MPI_Datatype own_type, void* data, int count,
                   MPI_Datatype type, MPI_Comm ranks, MPI_Request* request) {
  int size = 0;
  MPI_Comm_size(ranks, &size);
  for (std::atomic<int64_t>* counter : {&bytes_sent, &bytes_received, &bytes_gathered})
    *counter += int64_t{count} * (size - 1);
  return PMPI_Iallgather(own, own_count, own_type, data, count, type, ranks, request);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility pop

namespace muon::test {
namespace {

struct Traffic {
  int64_t sent = 0;
  int64_t received = 0;
  int64_t gathered = 0;
};

// Has the scenario write what this process moves in a step.
Scenario counted(Scenario scenario, Traffic& traffic) {
  scenario.before_step = [](int, Rank&) { bytes_sent = bytes_received = bytes_gathered = 0; };
  scenario.after_step = [&traffic](int, Rank&) {
    traffic = {bytes_sent, bytes_received, bytes_gathered};
  };
  return scenario;
}

void require_traffic_as_planned(const std::vector<Axis>& axes,
                                const std::vector<Placement>& placements) {
  Scenario scenario{.axes = axes, .ranks_per_node = 4};
  int64_t result_bytes = 0;
  for (int index = 0; index < 37; ++index) {
    const Shape shape = index % 3 == 0 ? Shape{13, 40} : Shape{30, 17};
    scenario.params.push_back({.name = "w" + std::to_string(index),
                               .shape = shape,
                               .placements = placements,
                               .strategy = MUON_STRATEGY_OWNER});
    result_bytes += 4 * shape[0] * shape[1];
  }
  MpiBackend backend;
  Traffic all;
  const RankReport plan =
      require_bits_of_one_rank(counted(scenario, all), backend).ranks[world_rank()];
  // The guards' share is what the same parameters cost under AdamW, which moves no matrix.
  Traffic guards;
  scenario.groups = {preset_group(MUON_PRESET_ADAMW)};
  run(counted(scenario, guards), backend);

  const int64_t sent = all.sent - guards.sent;
  const int64_t received = all.received - guards.received;
  if (sent != plan.planned_sent || received != plan.planned_received) {
    give_up("it sent " + std::to_string(sent) + " bytes and received " + std::to_string(received) +
            ", but the plan says " + std::to_string(plan.planned_sent) + " and " +
            std::to_string(plan.planned_received));
  }
  if (std::max(sent, received) > result_bytes) give_up("it moved more than the results' own bytes");
  if (all.gathered == 0) give_up("MPI's own all-gather took no part");
}

}  // namespace

void run_tests() {
  require_traffic_as_planned({{"replicate", 16}}, {replicate()});
  passed("DDP on 16 ranks moves the plan's bytes, and has the bits of one rank");
  require_traffic_as_planned({{"replicate", 4}, {"shard", 4}}, {replicate(), shard(0)});
  passed("so does HSDP on 4 by 4");
}

}  // namespace muon::test

// Runs scenarios on MPI processes, and holds them to the bits of one rank. Start it on 8 ranks.
#include <mpi.h>

#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <thread>

#include "tests/support/collectives.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/examples.hpp"
#include "tests/support/generator.hpp"

namespace muon::test {
namespace {

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

// MPI's own waits spin, which starves the working ranks when there are more ranks than cores.
void wait_quietly(MPI_Request request) {
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void barrier() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  wait_quietly(request);
}

void broadcast(Values& values, int root) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibcast(values.data(), static_cast<int>(values.size()), MPI_DOUBLE, root, MPI_COMM_WORLD,
             &request);
  wait_quietly(request);
}

void broadcast(Record& record, int root) {
  Values joined;
  for (const Values& row : record) {
    joined.push_back(static_cast<double>(row.size()));
    joined.insert(joined.end(), row.begin(), row.end());
  }
  Values size = {static_cast<double>(joined.size())};
  broadcast(size, root);
  joined.resize(static_cast<size_t>(size[0]));
  broadcast(joined, root);
  record.clear();
  for (auto next = joined.begin(); next != joined.end(); next += std::ssize(record.back()) + 1) {
    record.emplace_back(next + 1, next + 1 + static_cast<int64_t>(*next));
  }
}

[[noreturn]] void give_up(const std::string& reason) {
  std::fprintf(stderr, "FAILED on process %d: %s\n", world_rank(), reason.c_str());
  MPI_Abort(MPI_COMM_WORLD, 1);
  std::abort();
}

// A scenario runs on the first processes of the world.
class MpiBackend : public Backend {
 public:
  MpiBackend() {
    for (int size = 1; size <= 8; ++size) {
      MPI_Comm_split(MPI_COMM_WORLD, world_rank() < size ? 0 : MPI_UNDEFINED, 0,
                     &communicators_[size]);
    }
  }

  ~MpiBackend() override {
    for (int size = world_rank() + 1; size <= 8; ++size) MPI_Comm_free(&communicators_[size]);
  }

  void run(muon_mesh_desc desc, int num_ranks, const RankBody& body) override {
    try {
      if (world_rank() < num_ranks) run_own_rank(desc, communicators_[num_ranks], body);
    } catch (const std::exception& error) {
      give_up(error.what());
    }
    barrier();
  }

  void share(std::vector<Record>& records) override {
    for (int rank = 0; rank < std::ssize(records); ++rank) broadcast(records[rank], rank);
  }

 private:
  static void run_own_rank(muon_mesh_desc desc, MPI_Comm communicator, const RankBody& body) {
    desc.transport = MUON_TRANSPORT_MPI;
    desc.mpi_comm = MPI_Comm_c2f(communicator);
    muon_mesh* mesh = nullptr;
    check(muon_mesh_create(&desc, &mesh));
    const Handle<muon_mesh> handle(mesh);
    body(mesh);
    check(muon_mesh_shutdown(mesh));
  }

  MPI_Comm communicators_[9] = {};
};

void require_nothing(const std::string& findings) {
  if (!findings.empty()) give_up(findings);
}

Results require_bits_of_one_rank(const Scenario& scenario, Backend& backend) {
  Results results = run(scenario, backend);
  if (world_rank() == 0) {
    const std::string findings = compare_bits(scenario, results, run(unsharded(scenario))) +
                                 compare_with_reference(scenario, results);
    if (!findings.empty()) give_up(findings + describe(scenario));
  }
  return results;
}

void require_refusal_everywhere(Rank& rank) {
  check(rank.create());
  const Record before = rank.snapshot();
  rank.prepare(0);
  if (rank.rank == 3) rank.tensor(1, MUON_ROLE_WEIGHT).data = nullptr;
  if (rank.step() != MUON_ERROR_INVALID_ARGUMENT ||
      std::string(muon_last_error()).find("down") == std::string::npos ||
      rank.snapshot() != before) {
    throw std::runtime_error("one rank's missing weight was not refused by name");
  }
  rank.prepare(0);
  check(rank.step());
}

void passed(const char* behaviour) {
  if (world_rank() == 0) std::printf("ok: %s\n", behaviour);
}

void run_tests() {
  MpiBackend backend;
  for (const Scenario& scenario : data_parallel_scenarios()) {
    require_bits_of_one_rank(scenario, backend);
  }
  passed("ten steps on FSDP, HSDP and DDP have the bits of one rank");

  require_nothing(check_two_sub_meshes(require_bits_of_one_rank(two_sub_meshes(), backend)));
  passed("buckets on two sub-meshes run on their own owners");

  for_each_rank(two_sub_meshes(), backend, require_refusal_everywhere);
  passed("bad input on one rank is reported on all");

  for (uint64_t seed = 60000; seed < 60012; ++seed) {
    require_bits_of_one_rank(random_scenario(seed), backend);
  }
  passed("random layouts have the bits of one rank");

  for (const Placement& placement : {replicate(), shard(0), owned(1)}) {
    const Scenario scenario{.axes = {{"dp", 3}}, .params = {{"w", {6, 7}, {placement}}}};
    require_nothing(verify_collectives(scenario, backend, {}));
  }
  passed("each placement unshards and reduces");
}

}  // namespace
}  // namespace muon::test

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size != 8) muon::test::give_up("start this program on 8 ranks");
  muon::test::run_tests();
  return MPI_Finalize();
}

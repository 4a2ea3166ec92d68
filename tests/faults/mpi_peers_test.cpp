// Peers that fail as MPI processes, and the start and end of MPI. Each test suite needs its own
// launch.
#include <mpi.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <optional>
#include <thread>

#include "tests/faults/phases.hpp"

namespace muon::test {
namespace {

using namespace std::chrono_literals;

constexpr std::array kAllRanks = {-1};
constexpr int64_t kShortMs = 3000;

int start_mpi(int level = MPI_THREAD_MULTIPLE) {
  int provided = 0;
  int rank = 0;
  MPI_Init_thread(nullptr, nullptr, level, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

// MPI's blocking calls spin, and there may be more ranks than cores.
void meet() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    std::this_thread::sleep_for(1ms);
  }
}

muon_status open(muon_mesh** mesh, muon_transport transport, int64_t timeout_ms = kPatientMs) {
  muon_mesh_desc desc = mesh_desc(kAllRanks, timeout_ms);
  desc.transport = transport;
  int started = 0;
  MPI_Initialized(&started);
  if (transport == MUON_TRANSPORT_MPI && started != 0) desc.mpi_comm = MPI_Comm_c2f(MPI_COMM_WORLD);
  return muon_mesh_create(&desc, mesh);
}

muon_mesh* world_mesh(int64_t timeout_ms = kPatientMs) {
  muon_mesh* mesh = nullptr;
  EXPECT_TRUE(ok(open(&mesh, MUON_TRANSPORT_MPI, timeout_ms)));
  return mesh;
}

// A job for each phase, each ready for its call, so that one signal serves them all.
class ReadyJobs {
 public:
  explicit ReadyJobs(int64_t timeout_ms) {
    std::array<char, 512> root{};
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) std::snprintf(root.data(), root.size(), "%s", scratch_.emplace().path());
    MPI_Bcast(root.data(), root.size(), MPI_CHAR, 0, MPI_COMM_WORLD);
    for (const Phase& phase : kPhases) {
      folders_.push_back(std::string(root.data()) + "/" + phase.name);
      meet();
      jobs_.emplace_back(world_mesh(timeout_ms));
      EXPECT_TRUE(ok(phase.prepare(jobs_.back(), folders_.back().c_str()))) << phase.name;
    }
    meet();
  }

  // Side by side, so that timeouts overlap.
  void for_each(const std::function<void(const Phase&, Job&, const char*)>& body) {
    std::vector<std::jthread> threads;
    threads.reserve(kPhases.size());
    for (size_t i = 0; i < kPhases.size(); ++i) {
      threads.emplace_back([&, i] {
        SCOPED_TRACE(kPhases[i].name);
        body(kPhases[i], jobs_[i], folders_[i].c_str());
      });
    }
  }

  std::vector<Job::Values> buffers() {
    std::vector<Job::Values> all;
    for (const Job& job : jobs_) all.insert(all.end(), {job.weights, job.grads, job.full});
    return all;
  }

 private:
  std::optional<ScratchFolder> scratch_;
  std::vector<std::string> folders_;
  std::deque<Job> jobs_;
};

void expect_late_and_refused_calls_to_recover(int rank) {
  ReadyJobs jobs(kPatientMs);
  jobs.for_each([&](const Phase& phase, Job& job, const char* folder) {
    if (rank == 2) std::this_thread::sleep_for(50ms);
    expect_refusal_on_every_rank(phase, job, rank, folder);
  });
  meet();
}

void expect_a_stopped_rank_to_time_out(int rank) {
  pid_t victim = getpid();
  MPI_Bcast(&victim, sizeof victim, MPI_BYTE, 2, MPI_COMM_WORLD);
  ReadyJobs jobs(kShortMs);
  if (rank == 2) std::raise(SIGSTOP);
  if (rank != 2) jobs.for_each(expect_peer_failure);
  const std::vector<Job::Values> before = jobs.buffers();
  if (rank == 0) kill(victim, SIGCONT);
  meet();
  // What the survivors sent is still there, so the resumed rank may finish some of its calls.
  jobs.for_each([&](const Phase& phase, Job& job, const char* folder) {
    EXPECT_TRUE(phase.call(job, folder) != MUON_OK || rank == 2);
  });
  meet();
  EXPECT_TRUE(rank == 2 || jobs.buffers() == before);
}

TEST(Survivable, PeersThatAreLateRefusedOrStopped) {
  const int rank = start_mpi();
  expect_late_and_refused_calls_to_recover(rank);
  expect_a_stopped_rank_to_time_out(rank);

  Job outlives_mpi(world_mesh());
  EXPECT_TRUE(ok(outlives_mpi.create()));
  meet();
  MPI_Finalize();
  EXPECT_TRUE(gave(outlives_mpi.step(), MUON_ERROR_TRANSPORT, "finalised"));
}

TEST(Absent, APeerThatNeverCreatesItsMeshTimesOut) {
  muon_mesh* mesh = nullptr;
  if (start_mpi() == 2) {
    std::this_thread::sleep_for(1s);
  } else {
    EXPECT_TRUE(gave(open(&mesh, MUON_TRANSPORT_MPI, 200), MUON_ERROR_TIMEOUT, "their meshes"));
  }
  MPI_Finalize();
}

// Run by survive.sh.
TEST(Killed, SurvivorsGetAnErrorAndCanDestroyEverything) {
  const char* verdicts = std::getenv("MUON_TEST_VERDICTS");
  ASSERT_NE(verdicts, nullptr);
  const int rank = start_mpi();
  {
    ReadyJobs jobs(kShortMs);
    if (rank == 2) {
      std::this_thread::sleep_for(100ms);
      std::raise(SIGKILL);
    }
    jobs.for_each(expect_peer_failure);
  }
  std::fflush(stdout);
  std::ofstream(verdicts, std::ios::app) << (HasFailure() ? "failed\n" : "passed\n");
  std::_Exit(EXIT_SUCCESS);
}

TEST(World, StartsMpiAndEndsItAtShutdown) {
  muon_mesh* mesh = nullptr;
  EXPECT_TRUE(gave(open(&mesh, MUON_TRANSPORT_MPI), MUON_ERROR_INVALID_STATE, "not been started"));
  ASSERT_TRUE(ok(open(&mesh, MUON_TRANSPORT_MPI_WORLD)));
  Job job(mesh);
  EXPECT_TRUE(ok(job.create()));
  EXPECT_TRUE(ok(job.step()));
  std::jthread([&] {
    EXPECT_TRUE(gave(muon_mesh_shutdown(job.mesh), MUON_ERROR_INVALID_STATE, "thread"));
  }).join();
  EXPECT_TRUE(ok(muon_mesh_shutdown(job.mesh)));
  int ended = 0;
  MPI_Finalized(&ended);
  EXPECT_NE(ended, 0);
  EXPECT_TRUE(gave(open(&mesh, MUON_TRANSPORT_MPI_WORLD), MUON_ERROR_INVALID_STATE, "finalised"));
}

TEST(Funneled, IsRefusedWithTheFix) {
  start_mpi(MPI_THREAD_FUNNELED);
  muon_mesh* mesh = nullptr;
  EXPECT_TRUE(
      gave(open(&mesh, MUON_TRANSPORT_MPI), MUON_ERROR_INVALID_STATE, "MPI_THREAD_MULTIPLE"));
  MPI_Finalize();
}

TEST(Serialized, IsEnoughForAStepBesideACollective) {
  start_mpi(MPI_THREAD_SERIALIZED);
  Job stepping(world_mesh());
  Job gathering(world_mesh());
  EXPECT_TRUE(ok(stepping.create()));
  EXPECT_TRUE(ok(gathering.create()));
  std::jthread other([&] {
    for (int i = 0; i < 20; ++i) EXPECT_TRUE(ok(gathering.unshard()));
  });
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(ok(stepping.step()));
  other.join();
  MPI_Finalize();
}

// Run with the plugin that was built for the other MPI.
TEST(OtherAbi, IsRefusedWithTheFix) {
  start_mpi();
  muon_mesh* mesh = nullptr;
  EXPECT_TRUE(gave(open(&mesh, MUON_TRANSPORT_MPI), MUON_ERROR_UNAVAILABLE, "was built for"));
  MPI_Finalize();
}

}  // namespace
}  // namespace muon::test

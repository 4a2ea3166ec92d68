// A peer that fails, among three ranks as threads.
#include <barrier>
#include <thread>

#include "tests/faults/phases.hpp"

namespace muon::test {
namespace {

using namespace std::chrono_literals;

class Peers : public testing::TestWithParam<Phase> {
 protected:
  muon_status prepare(Job& job) { return GetParam().prepare(job, folder_.path()); }
  muon_status call(Job& job) { return GetParam().call(job, folder_.path()); }

  ScratchFolder folder_;
  std::barrier<> all_{3};
};

INSTANTIATE_TEST_SUITE_P(Threads, Peers, testing::ValuesIn(kPhases),
                         testing::PrintToStringParamName());

TEST_P(Peers, OneThatIsGoneIsNamedWithoutWaitingForTheTimeout) {
  run_jobs(thread_meshes({3}), [&](Job& job, int32_t rank) {
    EXPECT_TRUE(ok(prepare(job)));
    all_.arrive_and_wait();
    if (rank == 2) return;
    EXPECT_TRUE(gave(call(job), MUON_ERROR_TRANSPORT, "rank 2"));
  });
}

TEST_P(Peers, OneThatIsLateIsWaitedFor) {
  run_jobs(thread_meshes({3}), [&](Job& job, int32_t rank) {
    EXPECT_TRUE(ok(prepare(job)));
    if (rank == 2) std::this_thread::sleep_for(30ms);
    EXPECT_TRUE(ok(call(job)));
  });
}

TEST_P(Peers, OneWithABadArgumentFailsAllAndChangesNothing) {
  run_jobs(thread_meshes({3}), [&](Job& job, int32_t rank) {
    expect_refusal_on_every_rank(GetParam(), job, rank, folder_.path());
  });
}

TEST_P(Peers, AbortFromAnotherThreadFreesARankThatWaitsForOne) {
  run_jobs(thread_meshes({3}), [&](Job& job, int32_t rank) {
    EXPECT_TRUE(ok(prepare(job)));
    all_.arrive_and_wait();
    if (rank == 0) {
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(20ms);
        EXPECT_TRUE(ok(muon_mesh_abort(job.mesh)));
      });
      EXPECT_TRUE(gave(call(job), MUON_ERROR_ABORTED));
    }
    all_.arrive_and_wait();
    EXPECT_TRUE(gave(call(job), rank == 0 ? MUON_ERROR_ABORTED : MUON_ERROR_TRANSPORT));
  });
}

// The phases run side by side, so that their timeouts overlap.
TEST(StoppedPeer, TimesOutAndWritesNothingWhenItResumes) {
  const auto stop_in = [](const Phase& phase) {
    SCOPED_TRACE(phase.name);
    const ScratchFolder folder;
    std::barrier all(3);
    run_jobs(thread_meshes({3}, 2000), [&](Job& job, int32_t rank) {
      EXPECT_TRUE(ok(phase.prepare(job, folder.path())));
      const std::array before = {job.weights, job.grads};
      if (rank != 2) expect_peer_failure(phase, job, folder.path());
      all.arrive_and_wait();
      EXPECT_NE(phase.call(job, folder.path()), MUON_OK) << phase.name;
      all.arrive_and_wait();
      EXPECT_TRUE(before == (std::array{job.weights, job.grads})) << phase.name;
    });
  };
  std::vector<std::jthread> threads;
  threads.reserve(kPhases.size());
  for (const Phase& phase : kPhases) threads.emplace_back(stop_in, phase);
}

TEST(FailedOptimizer, LeavesItsMeshUsableAndResumesFromACheckpoint) {
  const ScratchFolder folder;
  std::barrier both(2);
  run_jobs(thread_meshes({2}), [&](Job& job, int32_t rank) {
    EXPECT_TRUE(ok(warm_up(job, folder.path())));
    EXPECT_TRUE(ok(job.step()));
    const Job::Values expected = job.weights;
    both.arrive_and_wait();
    if (rank == 0) {
      const muon_step_desc desc = job.step_desc();
      muon_step* step = nullptr;
      EXPECT_TRUE(ok(muon_step_begin(job.optimizer, &desc, &step)));
      muon_step_destroy(step);
    }
    both.arrive_and_wait();
    for (int again = 0; again < 2; ++again) {
      EXPECT_TRUE(gave(job.step(), rank == 0 ? MUON_ERROR_ABORTED : MUON_ERROR_TRANSPORT));
    }
    EXPECT_NE(job.save(folder.path()), MUON_OK);

    EXPECT_TRUE(ok(job.create()));
    EXPECT_TRUE(ok(job.load(folder.path())));
    EXPECT_TRUE(ok(job.step()));
    EXPECT_EQ(job.weights, expected);
  });
}

TEST(DifferentCalls, AreAnErrorOnEveryRank) {
  const ScratchFolder folder;
  run_jobs(thread_meshes({2}, 1000), [&](Job& job, int32_t rank) {
    EXPECT_TRUE(ok(job.create()));
    EXPECT_NE(rank == 0 ? job.step() : job.save(folder.path()), MUON_OK);
    EXPECT_EQ(job.weights, Job::Values{});
  });
}

}  // namespace
}  // namespace muon::test

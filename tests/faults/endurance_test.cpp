#include <barrier>
#include <cmath>

#include "tests/faults/injector.hpp"
#include "tests/faults/job.hpp"

namespace muon::test {
namespace {

TEST(Endurance, TenThousandStepsOnFourRanksKeepMemoryFlatAndReplicasIdentical) {
  constexpr int64_t kSteps = 10000;
  constexpr int64_t kWarmUp = 100;
  // Queues and their spare buffers may be caught a block larger or smaller. A leak of the smallest
  // allocation on one rank in each step would be ten times this.
  constexpr int64_t kSlackBytes = 16 << 10;
  std::array<Job::Values, 4> weights{};
  Holdings early;
  Holdings late;
  std::barrier all(4);
  run_jobs(thread_meshes({2, 2}), [&](Job& job, int32_t rank) {
    const auto measure = [&](Holdings& result) {
      all.arrive_and_wait();
      if (rank == 0) result = holdings();
      all.arrive_and_wait();
    };
    job.groups[0].weight_decay = 0.1;
    muon_status status = job.create();
    for (int64_t step = 0; step < kSteps; ++step) {
      if (step == kWarmUp) measure(early);
      job.fill_grads(step);
      if (status == MUON_OK) status = step % 50 == 0 ? job.early_step() : job.step();
      if (status == MUON_OK && step % 10 == 0) status = job.unshard();
    }
    measure(late);
    EXPECT_TRUE(ok(status));
    std::array<int64_t, Job::kParams> counts{};
    EXPECT_TRUE(ok(muon_optimizer_get_step_counts(job.optimizer, counts.data(), Job::kParams)));
    EXPECT_EQ(counts, (std::array{kSteps, kSteps, kSteps}));
    weights[rank] = job.weights;
  });
  EXPECT_EQ(weights[0], weights[2]);
  EXPECT_EQ(weights[1], weights[3]);
  EXPECT_TRUE(std::isnormal(weights[0][0][0]));
  EXPECT_NEAR(late.bytes, early.bytes, kSlackBytes);
  EXPECT_EQ(late.device_blocks, early.device_blocks);
  EXPECT_EQ(late.threads, early.threads);
  EXPECT_EQ(late.files, early.files);
  std::printf("heap after %d steps: %d bytes; after %d: %d bytes\n", int{kWarmUp},
              static_cast<int>(early.bytes), int{kSteps}, static_cast<int>(late.bytes));
}

}  // namespace
}  // namespace muon::test

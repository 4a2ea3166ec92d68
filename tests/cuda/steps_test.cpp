// What only the mocks can show of whole steps through the C ABI.
#include <barrier>
#include <thread>

#include "tests/conformance/suite.hpp"
#include "tests/cuda/backend.hpp"
#include "tests/cuda/mocks/mocks.hpp"
#include "tests/cuda/rig.hpp"
#include "tests/support/generator.hpp"

namespace muon::test {
namespace {

Scenario pipelined(int ranks) {
  return {.axes = {{"dp", ranks}},
          .params = copies_of({"w", {12, 40}, {shard(0)}}, 9),
          .precision = MUON_DTYPE_F16,
          .bucket_bytes = 1024};
}

muon_status queue_step(Rank& rank) {
  return muon_optimizer_step(rank.optimizer.get(), &rank.step_desc, nullptr);
}

// The input's rounding to bf16 is most of such a result, so both layouts must round it alike.
TEST(Steps, AMatrixOfRankOneGetsNearlyTheSameUpdateWhetherOrNotItTravels) {
  Scenario scenario{.axes = {{"dp", 2}},
                    .params = {{"w", {32, 96}, {shard(0)}}},
                    .steps = 1,
                    .precision = MUON_DTYPE_F16};
  scenario.params[0].strategy = MUON_STRATEGY_OWNER;
  scenario.edit_grad = [](int /*step*/, int /*param*/, Values& grad) {
    const Values drawn = grad;
    for (size_t i = 0; i < grad.size(); ++i) grad[i] = drawn[i / 96] * drawn[32 + i % 96];
  };
  NcclBackend backend;
  const Values alone = run(unsharded(scenario), backend).params[0].weight;
  const Values sharded = run(scenario, backend).params[0].weight;
  EXPECT_LT(distance(alone, sharded), 0.02 * distance(alone, scenario.initial_weight(0)));
}

TEST(Steps, InASteadyStateTheHostRunsAheadAndNeitherAllocatesNorWaits) {
  for (const int32_t flags : {0, +MUON_STEP_GRAPH, +MUON_STEP_NO_GRAPH}) {
    Scenario scenario = pipelined(2);
    scenario.step_flags = flags;
    NcclBackend backend;
    std::barrier meeting(2);
    for_each_rank(scenario, backend, [&](Rank& rank) {
      check(rank.create());
      rank.prepare(0);
      check(rank.step());
      check(rank.step());
      meeting.arrive_and_wait();
      const mocks::Counters before = mocks::counters();
      meeting.arrive_and_wait();
      for (int step = 0; step < 8; ++step) EXPECT_EQ(queue_step(rank), MUON_OK);
      meeting.arrive_and_wait();
      const mocks::Counters after = mocks::counters();
      EXPECT_GT(mocks::pending(), 0);
      meeting.arrive_and_wait();
      EXPECT_EQ(after.allocations, before.allocations);
      EXPECT_EQ(after.waits, before.waits);
      // By default a graph holds a batch, and never a transfer: each matrix here is one.
      const int graphs_a_step = flags == 0 ? 9 : flags == MUON_STEP_GRAPH ? 2 : 0;
      EXPECT_EQ(after.graph_launches - before.graph_launches, 8 * graphs_a_step);
      check(rank.step());
    });
  }
}

// The harness waits for each step, which hides a race between steps from the mocks.
TEST(Steps, QueuedBackToBackOnRandomLayoutsTheyDoNotRace) {
  NcclBackend backend;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Scenario scenario = random_scenario(500 + seed, {.max_ranks = 4, .precision = MUON_DTYPE_F16});
    scenario.step_flags = seed % 2 == 0 ? 0 : MUON_STEP_GRAPH;
    for_each_rank(scenario, backend, [](Rank& rank) {
      check(rank.create());
      rank.prepare(0);
      for (int step = 0; step < 3; ++step) check(queue_step(rank));
      check(rank.step());
    });
  }
}

// What a first step in fp16 adds to the counters of launches, products and scalar bytes.
mocks::Counters count_step(const std::vector<Param>& params) {
  mocks::Counters counts;
  GpuBackend backend;
  for_each_rank({.params = params, .precision = MUON_DTYPE_F16}, backend, [&](Rank& rank) {
    check(rank.create());
    rank.prepare(0);
    const mocks::Counters before = mocks::counters();
    check(rank.step());
    const mocks::Counters after = mocks::counters();
    counts.launches = after.launches - before.launches;
    counts.products = after.products - before.products;
    counts.scalar_bytes = after.scalar_bytes - before.scalar_bytes;
  });
  return counts;
}

TEST(Steps, MatricesOfOneShapeShareTheirLaunches) {
  const mocks::Counters one = count_step(copies_of({"w", {16, 48}}, 1));
  const mocks::Counters many = count_step(copies_of({"w", {16, 48}}, 40));
  EXPECT_EQ(many.launches + many.products, one.launches + one.products);
}

TEST(Steps, TallMatricesAddOnlyTheirOwnWideProductsToABatchAndNothingIsMovedSingly) {
  const mocks::Counters wide = count_step({{"first", {16, 48}}, {"second", {16, 48}}});
  const mocks::Counters mixed = count_step({{"first", {16, 48}}, {"second", {48, 16}}});
  EXPECT_EQ(mixed.launches, wide.launches);
  EXPECT_EQ(mixed.products, wide.products + 4);  // Two Gram products, and the two that apply.
  EXPECT_EQ(mixed.scalar_bytes, wide.scalar_bytes);
}

TEST(Steps, ADeadPeerIsATimeoutEvenForAHostThatOnlyWaitsForItsStream) {
  Scenario scenario = pipelined(2);
  scenario.timeout_ms = 3000;
  NcclBackend backend;
  for_each_rank(scenario, backend, [](Rank& rank) {
    check(rank.create());
    rank.prepare(0);
    check(rank.step());
    if (rank.rank == 1) return;
    EXPECT_EQ(queue_step(rank), MUON_OK);
    check_cuda(cudaStreamSynchronize(static_cast<cudaStream_t>(rank.backend.stream())));
    EXPECT_EQ(queue_step(rank), MUON_ERROR_TIMEOUT);
    EXPECT_NE(std::string(muon_last_error()).find("rank 1"), std::string::npos)
        << muon_last_error();
  });
}

TEST(Steps, WhicheverCallFailsTheErrorIsReportedAndNothingLeaks) {
  const Scenario scenario{.params = {{"w", {6, 6}}}};
  GpuBackend backend;
  const int64_t live = mocks::counters().live;
  int64_t nth = 1;
  for (bool failed = true; failed; ++nth) {
    for_each_rank(scenario, backend, [&](Rank& rank) {
      check(rank.create());
      rank.prepare(0);
      mocks::fail_call(nth);
      const muon_status status =
          muon_optimizer_step(rank.optimizer.get(), &rank.step_desc, &rank.stats);
      failed = mocks::fail_call(0);
      EXPECT_EQ(status == MUON_ERROR_DEVICE || status == MUON_ERROR_OUT_OF_MEMORY, failed)
          << nth << ": " << muon_status_name(status);
    });
    ASSERT_EQ(mocks::counters().live, live) << nth;
  }
  EXPECT_GT(nth, 50);
}

// The back end that `./dev gpu-check` starts as two processes.
TEST(Steps, ThePairBackEndPassesItsIdAndResultsThroughFiles) {
  std::string folder = (std::filesystem::temp_directory_path() / "muon-pair-XXXXXX").string();
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  const auto run_rank = [&](int rank) {
    PairBackend backend(rank, folder);
    for (const int ranks : {2, 1, 2}) EXPECT_EQ(verify(pipelined(ranks), backend), "");
  };
  std::thread other(run_rank, 1);
  run_rank(0);
  other.join();
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace muon::test

// Steps in flight: begin, hand over, query, wait; and what happens when a peer never comes.
#include <latch>

#include "tests/api/suite.hpp"
#include "tests/support/generator.hpp"

namespace muon::test {
namespace {

Handle<muon_step> begin_step(Rank& rank) {
  muon_step* step = nullptr;
  check(muon_step_begin(rank.optimizer.get(), &rank.step_desc, &step));
  return Handle<muon_step>(step);
}

bool is_done(muon_step* step, int64_t timeout_ms) {
  int32_t done = -1;
  check(muon_step_query(step, timeout_ms, &done));
  return done != 0;
}

Handle<muon_step> begin_early(Rank& rank) {
  check(rank.create());
  rank.prepare(0);
  rank.step_desc.tensors = nullptr;
  rank.step_desc.num_tensors = 0;
  return begin_step(rank);
}

muon_status submit(Rank& rank, muon_step* step, int bucket) {
  return muon_step_submit(step, rank.bucket(bucket).get(), rank.tensors.data(),
                          static_cast<int32_t>(rank.tensors.size()));
}

TEST(Step, BeginReturnsBeforeThePeerHasBegunAndCopiesItsDescription) {
  Scenario scenario = small_model();
  scenario.steps = 1;
  std::latch first_has_begun(1);
  std::vector<Record> snapshots(2);
  on_ranks(scenario, [&](Rank& rank) {
    check(rank.create());
    rank.prepare(0);
    if (rank.rank == 1) first_has_begun.wait();
    const Handle<muon_step> step = begin_step(rank);
    if (rank.rank == 0) {
      EXPECT_FALSE(is_done(step.get(), 0));
      EXPECT_FALSE(is_done(step.get(), 5));
      muon_step* second = nullptr;
      EXPECT_TRUE(failed(muon_step_begin(rank.optimizer.get(), &rank.step_desc, &second),
                         MUON_ERROR_INVALID_STATE));
      int64_t counts[3] = {};
      EXPECT_TRUE(failed(muon_optimizer_set_step_counts(rank.optimizer.get(), counts, 3),
                         MUON_ERROR_INVALID_STATE));
      rank.tensors.assign(rank.tensors.size(), {});
      first_has_begun.count_down();
    }
    EXPECT_TRUE(is_done(step.get(), INT64_MAX));
    check(muon_step_wait(step.get()));
    snapshots[rank.rank] = rank.snapshot();
  });
  EXPECT_EQ(compare_bits(scenario, {gather(scenario, snapshots)}, run(unsharded(scenario))), "");
}

TEST(Step, CombinesRandomLayoutsWithGuardsQkClipAndManyDimensions) {
  for (uint64_t seed = 80000; seed < 80000 + series_length(80); ++seed) {
    const GeneratorOptions options{.inexact_strategies = seed % 2 == 0, .rare_features = true};
    ASSERT_EQ(verify(random_scenario(seed, options)), "");
  }
}

TEST(Step, KeepsItsStatisticsAfterALaterStep) {
  on_ranks(small_model(), [](Rank& rank) {
    check(rank.create());
    rank.prepare(0);
    const Handle<muon_step> first = begin_step(rank);
    check(muon_step_wait(first.get()));
    rank.prepare(1);
    check(rank.step());
    check(muon_step_get_stats(first.get(), &rank.stats));
    EXPECT_NEAR(rank.stats.grad_norm, run_reference(rank.scenario).steps[0].grad_norm, 1e-4);
  });
}

TEST(EarlyStep, RanksMayHandBucketsOverInDifferentOrders) {
  Scenario scenario = early_model(4);
  for (int i = 0; i < 6; ++i)
    scenario.params.push_back({std::to_string(i), {9 + i, 5}, {shard(i % 2)}});
  for (int i = 0; i < 6; ++i) scenario.buckets.push_back({.patterns = {std::to_string(i)}});
  scenario.steps = 6;
  EXPECT_EQ(verify(scenario), "");
}

TEST(EarlyStep, ReadsAGradientOnlyOnceItsBucketIsHandedOver) {
  Scenario scenario = early_model(2);
  scenario.steps = 1;

  std::vector<Record> snapshots(2);
  on_ranks(scenario, [&](Rank& rank) {
    const Handle<muon_step> step = begin_early(rank);
    for (int i = 0; i < 3; ++i) rank.local(i, MUON_ROLE_GRAD).scatter(Values(72, NAN));
    for (int i = 0; i < 3; ++i) {
      EXPECT_FALSE(is_done(step.get(), 0));
      rank.local(i, MUON_ROLE_GRAD).scatter(scenario.grad(0, i));
      check(submit(rank, step.get(), i));
    }
    check(muon_step_wait(step.get()));
    snapshots[rank.rank] = rank.snapshot();
  });
  EXPECT_EQ(compare_bits(scenario, {gather(scenario, snapshots)}, run(unsharded(scenario))), "");
}

TEST(EarlyStep, MisuseIsRefusedAndTheStepCanStillFinish) {
  on_ranks(early_model(2), [](Rank& rank) {
    Rank other(rank.scenario, rank.backend, rank.mesh);
    check(other.create());
    const Handle<muon_step> step = begin_early(rank);
    check(submit(rank, step.get(), 1));
    EXPECT_TRUE(failed(submit(rank, step.get(), 1), MUON_ERROR_INVALID_STATE));
    EXPECT_TRUE(refused(muon_step_submit(step.get(), other.bucket(0).get(), nullptr, 0)));
    EXPECT_TRUE(refused(muon_step_submit(step.get(), nullptr, nullptr, 0)));
    EXPECT_TRUE(failed(muon_step_wait(step.get()), MUON_ERROR_INVALID_STATE, {"bucket"}));
    check(submit(rank, step.get(), 0));
    check(submit(rank, step.get(), 2));
    check(muon_step_wait(step.get()));
    EXPECT_EQ(rank.snapshot().back(), (Values{1, 1, 1}));

    rank.prepare(1);
    rank.step_desc.flags = 0;
    const Handle<muon_step> plain = begin_step(rank);
    EXPECT_TRUE(failed(submit(rank, plain.get(), 0), MUON_ERROR_INVALID_STATE, {"EARLY"}));
    check(muon_step_wait(plain.get()));
  });
}

TEST(Step, DestroyedEarlyIsFinishedOnOneRank) {
  on_ranks(small_model(1), [](Rank& rank) {
    check(rank.create());
    rank.prepare(0);
    begin_step(rank).reset();
    EXPECT_EQ(rank.snapshot().back(), (Values{1, 1, 1}));
  });
}

TEST(Step, DestroyedWhileItWaitsForAPeerFailsTheOptimizerForGood) {
  std::latch created(2);
  std::latch destroyed(1);
  on_ranks(small_model(), [&](Rank& rank) {
    check(rank.create());
    rank.prepare(0);
    created.arrive_and_wait();
    if (rank.rank == 1) {
      destroyed.wait();
      EXPECT_NE(rank.step(), MUON_OK);
      return;
    }
    begin_step(rank).reset();
    destroyed.count_down();
    for (int i = 0; i < 2; ++i) EXPECT_TRUE(failed(rank.step(), MUON_ERROR_ABORTED));
    EXPECT_TRUE(rank.local(0, MUON_ROLE_WEIGHT).is_unchanged());
  });
}

TEST(Step, APeerThatNeverStepsIsATimeout) {
  Scenario scenario = small_model();
  scenario.timeout_ms = 1000;
  std::latch timed_out(1);
  on_ranks(scenario, [&](Rank& rank) {
    check(rank.create());
    if (rank.rank == 1) return timed_out.wait();
    rank.prepare(0);
    for (int i = 0; i < 2; ++i) EXPECT_TRUE(failed(rank.step(), MUON_ERROR_TIMEOUT));
    EXPECT_TRUE(rank.local(0, MUON_ROLE_WEIGHT).is_unchanged());
    timed_out.count_down();
  });
}

TEST(Step, APeerThatIsGoneIsAnErrorOnEverySurvivor) {
  std::latch created(3);
  on_ranks(small_model(3), [&](Rank& rank) {
    check(rank.create());
    created.arrive_and_wait();
    if (rank.rank == 1) return;
    rank.prepare(0);
    EXPECT_TRUE(failed(rank.step(), MUON_ERROR_TRANSPORT));
    EXPECT_TRUE(rank.local(0, MUON_ROLE_WEIGHT).is_unchanged());
  });
}

TEST(Step, AbortingTheMeshFromAnotherThreadEndsTheWait) {
  std::latch begun(1);
  std::latch ended(1);
  muon_mesh* waiting = nullptr;
  on_ranks(small_model(), [&](Rank& rank) {
    check(rank.create());
    if (rank.rank == 1) {
      begun.wait();
      check(muon_mesh_abort(waiting));
      return ended.wait();
    }
    rank.prepare(0);
    const Handle<muon_step> step = begin_step(rank);
    waiting = rank.mesh;
    begun.count_down();
    EXPECT_TRUE(failed(muon_step_wait(step.get()), MUON_ERROR_ABORTED));
    EXPECT_TRUE(failed(rank.step(), MUON_ERROR_ABORTED));
    ended.count_down();
  });
}

}  // namespace
}  // namespace muon::test

// The captures that the library makes unasked, on the mocks: when they fail, and without them.
#include <cstdlib>

#include "tests/conformance/suite.hpp"
#include "tests/cuda/backend.hpp"
#include "tests/cuda/mocks/mocks.hpp"

namespace muon::test {
namespace {

class DefaultCapture : public testing::Test {
  void TearDown() override {
    unsetenv("MUON_CUDA_GRAPHS");
    mocks::synchronize_in_capture(0);
  }
};

// One rank captures its whole step, unless that is timed. Otherwise each batch is captured. A batch
// that has both wide and tall matrices forks a further stream.
Scenario wide_and_tall(int32_t ranks, int32_t step_flags = 0) {
  Scenario scenario{.axes = {{"dp", ranks}},
                    .params = {{"wide", {2, 4, 10}, {shard(0)}, {.batch = {0}}},
                               {"tall", {2, 10, 4}, {shard(0)}, {.batch = {0}}}},
                    .steps = 3,
                    .precision = MUON_DTYPE_F16,
                    .step_flags = step_flags};
  scenario.groups[0].ns_steps = 2;
  return scenario;
}

TEST_F(DefaultCapture, WhicheverCallFailsTheStepsGoOnWithoutAGraph) {
  const Scenario scenario{.params = {{"w", {6, 6}}}, .precision = MUON_DTYPE_F16};
  GpuBackend backend;
  Record expected;
  int unharmed = 0;
  int64_t nth = 0;
  for (bool failed = true; failed; nth += 3) {
    for_each_rank(scenario, backend, [&](Rank& rank) {
      check(rank.create());
      rank.prepare(0);
      check(rank.step());
      mocks::fail_call(nth);
      const muon_status status =
          muon_optimizer_step(rank.optimizer.get(), &rank.step_desc, &rank.stats);
      failed = mocks::fail_call(0);
      if (status != MUON_OK) return;
      check(rank.step());
      if (nth == 0) expected = rank.snapshot();
      EXPECT_EQ(rank.snapshot(), expected) << nth;
      if (failed && nth > 0) ++unharmed;
    });
  }
  EXPECT_GT(unharmed, 8);
}

// Spoils the capture at every `stride`th of its calls in turn, and returns how often it did.
int expect_plain_bits(const Scenario& scenario, Backend& backend, int64_t stride) {
  const Results plain = run(wide_and_tall(scenario.num_ranks(), MUON_STEP_NO_GRAPH), backend);
  for (int spoiled = 0;; ++spoiled) {
    mocks::synchronize_in_capture(1 + spoiled * stride);
    EXPECT_EQ(compare_bits(scenario, run(scenario, backend), plain), "") << spoiled;
    if (!mocks::synchronize_in_capture(0)) return spoiled;
  }
}

TEST_F(DefaultCapture, WheneverAnotherThreadSynchronizesTheDeviceTheStepsKeepTheirBits) {
  GpuBackend alone;
  EXPECT_GT(expect_plain_bits(wide_and_tall(1), alone, 5), 6);
  EXPECT_GT(expect_plain_bits(wide_and_tall(1, MUON_STEP_TIMED), alone, 3), 4);
  NcclBackend over_nccl;
  EXPECT_GT(expect_plain_bits(wide_and_tall(2), over_nccl, 9), 1);
}

TEST_F(DefaultCapture, ASpoiledCaptureThatWasAskedForIsAnError) {
  GpuBackend backend;
  for_each_rank(wide_and_tall(1, MUON_STEP_GRAPH), backend, [](Rank& rank) {
    check(rank.create());
    rank.prepare(0);
    mocks::synchronize_in_capture(10);
    EXPECT_EQ(rank.step(), MUON_ERROR_DEVICE);
  });
}

TEST_F(DefaultCapture, TheVariableTurnsItOffButLeavesAGraphThatIsAskedFor) {
  NcclBackend backend;
  const auto captures = [&](const char* setting, const Scenario& scenario) {
    setenv("MUON_CUDA_GRAPHS", setting, 1);
    // A default capture must not even begin, so that another thread is free to synchronize.
    mocks::synchronize_in_capture(scenario.step_flags == 0 ? 1 : INT64_MAX);
    const int64_t before = mocks::counters().graph_launches;
    EXPECT_EQ(verify(scenario, backend), "");
    return mocks::synchronize_in_capture(0) || mocks::counters().graph_launches > before;
  };
  for (const int32_t ranks : {1, 2}) {
    EXPECT_TRUE(captures("on", wide_and_tall(ranks)));
    EXPECT_FALSE(captures("off", wide_and_tall(ranks)));
    EXPECT_TRUE(captures("off", wide_and_tall(ranks, MUON_STEP_GRAPH)));
  }
}

TEST_F(DefaultCapture, AnUnknownSettingIsRefusedByName) {
  setenv("MUON_CUDA_GRAPHS", "no", 1);
  GpuBackend backend;
  for_each_rank(wide_and_tall(1), backend, [](Rank& rank) {
    EXPECT_EQ(rank.create(), MUON_ERROR_INVALID_ARGUMENT);
    EXPECT_STREQ(muon_last_error(), "MUON_CUDA_GRAPHS is 'no'; use on or off");
  });
}

}  // namespace
}  // namespace muon::test

// Whole steps in CUDA graphs, through the C ABI. These run on a GPU as they do on the doubles.
#include <optional>

#include "tests/conformance/suite.hpp"
#include "tests/cuda/backend.hpp"
#include "tests/cuda/rig.hpp"

namespace muon::test {
namespace {

Scenario changing_scenario() {
  Scenario scenario{.axes = small_mesh(),
                    .params = {{"wide", {24, 72}, {shard(0)}},
                               {"tall", {50, 18}, {shard(0)}},
                               {"square", {32, 32}, {shard(1)}}},
                    .steps = 4,
                    .precision = MUON_DTYPE_F16,
                    .bucket_bytes = 1024};
  scenario.edit_groups = [](int step, std::vector<muon_group_desc>& groups) {
    groups[0].lr = 0.01 * (step + 1);
    groups[0].momentum = 0.9 - 0.1 * step;
  };
  return scenario;
}

TEST(Graphs, TheLibrarysReplaysGiveTheBitsOfPlainStepsWithNewValuesAndPointers) {
  Scenario scenario = changing_scenario();
  const Results plain = run_on_target(scenario);
  scenario.step_flags = MUON_STEP_GRAPH;
  EXPECT_EQ(compare_bits(scenario, run_on_target(scenario), plain), "");
  EXPECT_TRUE(conforms(scenario));
}

TEST(Graphs, AReplayedStepStillSkipsANonFiniteGradient) {
  Scenario scenario = changing_scenario();
  scenario.step_flags = MUON_STEP_GRAPH;
  scenario.edit_grad = [](int step, int param, Values& grad) {
    if (step == 2 && param == 1) grad.back() = INFINITY;
  };
  EXPECT_TRUE(conforms(scenario));
}

TEST(Graphs, TheCallersReplaysGiveTheBitsOfPlainStepsWithStagedValuesAndPointers) {
  Scenario scenario = changing_scenario();
  // Transfers that are staged through the host cannot be captured.
  if (typeid(target().backend) == typeid(GpuBackend)) scenario.axes = {{"dp", 1}};
  std::vector<Record> snapshots(scenario.num_ranks());
  for_each_rank(scenario, target().backend, [&](Rank& rank) {
    check(rank.create());
    std::optional<CallerGraph> graph;
    for (int step = 0; step < scenario.steps; ++step) {
      rank.prepare(step);
      check(muon_optimizer_prepare_graph(rank.optimizer.get(), &rank.step_desc));
      if (!graph) {
        // Other ranks' threads allocate meanwhile, which a capture in global mode would not allow.
        graph.emplace(
            static_cast<cudaStream_t>(rank.backend.stream()),
            [&] { check(muon_optimizer_step(rank.optimizer.get(), &rank.step_desc, nullptr)); },
            cudaStreamCaptureModeThreadLocal);
      }
      graph->replay();
    }
    snapshots[rank.rank] = rank.snapshot();
  });
  target().backend.share(snapshots);
  const Results plain = run_on_target(scenario);
  Results replayed = plain;
  replayed.params = gather(scenario, snapshots);
  EXPECT_EQ(compare_bits(scenario, replayed, plain), "");
}

TEST(Pointers, AHostTensorIsRefusedOnEveryRankAndTheNextStepWorks) {
  const Scenario scenario = changing_scenario();
  for_each_rank(scenario, target().backend, [](Rank& rank) {
    check(rank.create());
    rank.prepare(0);
    const Record before = rank.snapshot();
    std::vector<float> on_host(50 * 18);
    if (rank.rank == 0) rank.tensor(1, MUON_ROLE_GRAD).data = on_host.data();
    EXPECT_EQ(rank.step(), MUON_ERROR_INVALID_ARGUMENT);
    if (rank.rank == 0) {
      const std::string message = muon_last_error();
      EXPECT_TRUE(message.find("tall") != std::string::npos &&
                  message.find("host memory") != std::string::npos)
          << message;
    }
    EXPECT_EQ(rank.snapshot(), before);
    rank.prepare(0);
    EXPECT_EQ(rank.step(), MUON_OK) << muon_last_error();
  });
}

}  // namespace
}  // namespace muon::test

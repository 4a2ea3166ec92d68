// Saving and loading through the C ABI.
#include <gtest/gtest.h>

#include <cstring>

#include "tests/checkpoint/calls.hpp"
#include "tests/checkpoint/scratch.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/examples.hpp"
#include "tests/support/generator.hpp"

namespace muon::test {
namespace {

bool last_error_has(const char* part) { return std::strstr(muon_last_error(), part) != nullptr; }

// The unbroken run, which saves once it has taken `steps`.
Results run_and_save(Scenario scenario, int steps, const Scratch& folder,
                     int32_t flags = MUON_CHECKPOINT_WEIGHTS) {
  scenario.before_step = [&](int step, Rank& rank) {
    if (step == steps) check(save(rank, describe_checkpoint(rank, folder.path(), flags)));
  };
  return run(scenario);
}

Results resume(const Scenario& scenario, int first_step, const Scratch& folder) {
  std::vector<Record> snapshots(scenario.num_ranks());
  on_ranks(scenario, [&](Rank& rank) {
    check(load(rank, describe_checkpoint(rank, folder.path())));
    for (int step = first_step; step < scenario.steps; ++step) {
      rank.prepare(step);
      check(rank.step());
    }
    snapshots[rank.rank] = rank.snapshot();
  });
  return {.params = gather(scenario, snapshots)};
}

// Every kind of state: both algorithms, master weights, 16-bit moments and the caller's own.
Scenario mixed_model(const std::vector<Axis>& axes, const std::vector<Placement>& placements) {
  Scenario scenario{.axes = axes,
                    .params = {{.name = "up", .shape = {10, 7}},
                               {.name = "down", .shape = {7, 10}, .flags = MUON_PARAM_CALLER_STATE},
                               {.name = "half",
                                .shape = {5, 9},
                                .flags = MUON_PARAM_MASTER_WEIGHTS,
                                .weight_dtype = MUON_DTYPE_BF16,
                                .state_dtype = MUON_DTYPE_BF16},
                               {.name = "embedding", .shape = {2, 6}, .group = 1}},
                    .groups = {preset_group(MUON_PRESET_OPTAX), preset_group(MUON_PRESET_ADAMW)},
                    .steps = 6};
  for (Param& param : scenario.params) {
    param.placements = placements;
    param.stride_seed = axes.size();
  }
  // One step count then lags the others, and bias correction makes that matter.
  scenario.edit_grad = [](int step, int param, Values& grad) {
    if (step == 1 && param == 0) grad.clear();
  };
  return scenario;
}

TEST(Checkpoint, SavedOnHsdpItResumesBitForBitOnThreeRanksAndOnOne) {
  const Scratch folder;
  const Results unbroken = run_and_save(
      mixed_model({{"replicate", 2}, {"shard", 2}}, {replicate(), shard(0)}), 3, folder);
  for (const Scenario& next :
       {mixed_model({{"dp", 3}}, {shard(0)}), mixed_model({{"dp", 3}}, {shard(1)}),
        mixed_model({{"dp", 3}}, {owned(2)}), mixed_model({}, {})}) {
    EXPECT_EQ(compare_bits(next, resume(next, 3, folder), unbroken), "") << describe(next);
  }
}

TEST(Checkpoint, EveryRuleAndStochasticRoundingResumeBitForBitOnOtherMeshes) {
  const auto model = [](const std::vector<Axis>& axes, const std::vector<Placement>& placements) {
    Scenario scenario = every_rule(axes, placements);
    scenario.rounding_seed = 7;
    for (size_t i = 0; i < scenario.params.size(); i += 2) {
      Param& stack = scenario.params[i];
      stack.shape = {3, 8, 5};
      stack.view = {.batch = {0}, .sections = {6, 2}};
      stack.weight_dtype = MUON_DTYPE_BF16;
      stack.flags = MUON_PARAM_STOCHASTIC_ROUNDING;
    }
    return scenario;
  };
  const Scratch folder;
  const Results unbroken =
      run_and_save(model({{"replicate", 2}, {"shard", 2}}, {replicate(), shard(0)}), 1, folder);
  for (const Scenario& next : {model({{"dp", 4}}, {shard(0)}), model({{"dp", 3}}, {shard(1)}),
                               model({{"dp", 2}}, {owned(1)}), model({}, {})}) {
    EXPECT_EQ(compare_bits(next, resume(next, 1, folder), unbroken), "") << describe(next);
  }
}

TEST(Checkpoint, AnotherRulesStateIsRefusedByName) {
  const Scenario saved{.params = {{"w", {4, 6}}}, .groups = {preset_group(MUON_PRESET_NORMUON)}};
  const Scratch folder;
  run_and_save(saved, 1, folder);
  Scenario by_columns = saved;
  by_columns.groups[0].neurons = MUON_NEURONS_LONG_SIDE;
  Scenario dion = saved;
  dion.groups = {preset_group(MUON_PRESET_DION3)};
  for (const Scenario& other : {by_columns, dion}) {
    on_ranks(other, [&](Rank& rank) {
      const Record before = rank.snapshot();
      EXPECT_EQ(load(rank, describe_checkpoint(rank, folder.path())), MUON_ERROR_INVALID_ARGUMENT);
      EXPECT_TRUE(last_error_has("w")) << muon_last_error();
      EXPECT_EQ(rank.snapshot(), before);
    });
  }
}

TEST(Checkpoint, ReplicatedMatricesResumeBitForBitOnAnyNumberOfRanks) {
  const auto replicas = [](int32_t ranks) {
    return Scenario{.axes = {{"dp", ranks}},
                    .params = {{"a", {8, 4}}, {"b", {8, 4}}, {"c", {8, 4}}, {"d", {8, 4}}},
                    .steps = 6};
  };
  const Scratch folder;
  const Results unbroken = run_and_save(replicas(2), 3, folder);
  for (const int32_t ranks : {1, 2, 3}) {
    const Scenario next = replicas(ranks);
    EXPECT_EQ(compare_bits(next, resume(next, 3, folder), unbroken), "") << ranks;
  }
}

TEST(Checkpoint, RandomLayoutsSaveToOneRankAndLoadFromIt) {
  const Scratch folder;
  for (uint64_t seed = 1; seed <= series_length(40); ++seed) {
    Scenario spread = random_scenario(seed, {.max_ranks = 6});
    spread.steps = 2;
    spread.max_grad_norm = 0;  // A sum over ranks depends on the mesh.
    for (Param& param : spread.params) param.update_tensor = false;  // Or the weight is read-only.
    const Scenario alone = unsharded(spread);
    for (const auto& [from, to] : {std::pair{spread, alone}, std::pair{alone, spread}}) {
      const Results unbroken = run_and_save(from, 1, folder);
      ASSERT_EQ(compare_bits(spread, resume(to, 1, folder), unbroken), "") << describe(spread);
    }
  }
}

TEST(Checkpoint, WeightsAreSavedAndLoadedOnlyOnRequest) {
  const Scenario scenario{.params = {{"w", {4, 3}}}};
  const Scratch folder;
  run_and_save(scenario, 1, folder, 0);
  on_ranks(scenario, [&](Rank& rank) {
    EXPECT_EQ(load(rank, describe_checkpoint(rank, folder.path())), MUON_ERROR_INVALID_ARGUMENT);
    EXPECT_TRUE(last_error_has("w: the checkpoint was saved without its weight"));
  });
  run_and_save(scenario, 1, folder);
  on_ranks(scenario, [&](Rank& rank) {
    const Record before = rank.snapshot();
    check(load(rank, describe_checkpoint(rank, folder.path(), 0)));
    EXPECT_EQ(rank.read(0, MUON_ROLE_WEIGHT), before[0]);
    EXPECT_NE(rank.read(0, MUON_ROLE_MOMENTUM), before[1]);
  });
}

TEST(Checkpoint, MasterWeightsThatWereNotSavedRestartFromTheWeights) {
  Scenario scenario{.params = {{"w", {4, 3}}}};
  const Scratch folder;
  const Results unbroken = run_and_save(scenario, 1, folder);
  scenario.params[0].flags = MUON_PARAM_MASTER_WEIGHTS;
  EXPECT_EQ(resume(scenario, 1, folder).params[0].master, unbroken.params[0].weight);
}

TEST(Checkpoint, DamageThatOneRankFindsChangesNoRankAndTrainingGoesOn) {
  Scenario scenario = mixed_model({{"dp", 2}}, {shard(0)});
  const Scratch folder;
  const Results unbroken = run_and_save(scenario, 1, folder);
  const std::string name = folder.names(".safetensors").at(1);
  std::string bytes = folder.read(name);
  bytes[bytes.size() - 20] ^= 1;
  folder.write(name, bytes);

  scenario.before_step = [&](int /*step*/, Rank& rank) {
    EXPECT_EQ(load(rank, describe_checkpoint(rank, folder.path())), MUON_ERROR_CORRUPT);
    EXPECT_TRUE(last_error_has(name.c_str())) << muon_last_error();
  };
  EXPECT_EQ(compare_bits(scenario, run(scenario), unbroken), "");
}

TEST(Checkpoint, BadInputOnOneRankIsReportedOnAll) {
  struct Mistake {
    std::function<void(muon_checkpoint_desc&, Rank&)> make;
    muon_status status;
    const char* message;
  };
  const std::vector<Mistake> mistakes = {
      {[](auto& desc, auto&) { desc.path = nullptr; }, MUON_ERROR_INVALID_ARGUMENT, "path"},
      {[](auto& desc, auto&) { desc.path = ""; }, MUON_ERROR_INVALID_ARGUMENT, "path"},
      {[](auto& desc, auto&) { desc.flags = 64; }, MUON_ERROR_INVALID_ARGUMENT, "flags"},
      {[](auto& desc, auto&) { desc.reserved = 1; }, MUON_ERROR_INVALID_ARGUMENT, "reserved"},
      {[](auto& desc, auto&) { desc.num_tensors = -1; }, MUON_ERROR_INVALID_ARGUMENT, "tensors"},
      {[](auto& desc, auto&) { desc.flags = 0; }, MUON_ERROR_MISMATCH, "MUON_CHECKPOINT_WEIGHTS"},
      {[](auto&, Rank& rank) { rank.tensor(0, MUON_ROLE_WEIGHT).data = nullptr; },
       MUON_ERROR_INVALID_ARGUMENT, "up: its weight is missing"},
      {[](auto&, Rank& rank) { rank.tensor(1, MUON_ROLE_MOMENTUM).data = nullptr; },
       MUON_ERROR_INVALID_ARGUMENT, "down: its momentum is missing"}};
  const Scenario scenario = mixed_model({{"dp", 2}}, {shard(0)});
  const Scratch folder;
  run_and_save(scenario, 1, folder);
  const std::vector<std::string> files = folder.names();

  on_ranks(scenario, [&](Rank& rank) {
    const Record before = rank.snapshot();
    for (const Mistake& mistake : mistakes) {
      rank.prepare(0);
      muon_checkpoint_desc desc = describe_checkpoint(rank, folder.path());
      if (rank.rank == 1) mistake.make(desc, rank);
      for (const auto call : {save, load}) {
        EXPECT_EQ(call(rank, desc), mistake.status) << mistake.message;
        EXPECT_TRUE(last_error_has(mistake.message)) << muon_last_error();
      }
    }
    rank.prepare(0);
    const muon_checkpoint_desc desc = describe_checkpoint(rank, folder.path());
    EXPECT_EQ((rank.rank == 0 ? save : load)(rank, desc), MUON_ERROR_MISMATCH);
    EXPECT_EQ(muon_optimizer_save(rank.optimizer.get(), rank.rank == 0 ? &desc : nullptr),
              MUON_ERROR_INVALID_ARGUMENT);
    EXPECT_EQ(rank.snapshot(), before);
  });
  EXPECT_EQ(folder.names(), files);
}

TEST(Checkpoint, ItIsRefusedDuringAStepAndWithoutAnOptimizer) {
  const Scratch folder;
  on_ranks({.params = {{"w", {4, 3}}}}, [&](Rank& rank) {
    muon_step_desc early = initial(muon_step_desc_init);
    early.flags = MUON_STEP_EARLY;
    early.nonfinite = MUON_NONFINITE_SKIP_PARAM;
    muon_step* step = nullptr;
    check(muon_step_begin(rank.optimizer.get(), &early, &step));
    const Handle<muon_step> owner(step);
    const muon_checkpoint_desc desc = describe_checkpoint(rank, folder.path());
    EXPECT_EQ(save(rank, desc), MUON_ERROR_INVALID_STATE);
    EXPECT_EQ(load(rank, desc), MUON_ERROR_INVALID_STATE);
    EXPECT_EQ(muon_optimizer_save(nullptr, &desc), MUON_ERROR_INVALID_ARGUMENT);
  });
  EXPECT_TRUE(folder.names().empty());
}

}  // namespace
}  // namespace muon::test

// An optimizer between steps: growing it, its state, its workspace, and its handles' lifetimes.
#include "tests/api/suite.hpp"

namespace muon::test {
namespace {

// The description of what follows the first parameter and the first group.
muon_optimizer_desc rest_of(const Rank& rank) {
  auto desc = initial(muon_optimizer_desc_init);
  desc.params = rank.params.data() + 1;
  desc.num_params = static_cast<int32_t>(rank.params.size()) - 1;
  desc.groups = rank.groups.data() + 1;
  desc.num_groups = static_cast<int32_t>(rank.groups.size()) - 1;
  return desc;
}

void create_first_and_step(Rank& rank) {
  rank.desc.num_params = rank.desc.num_groups = 1;
  check(rank.create());
  rank.prepare(0);
  check(rank.step());
}

TEST(Extend, KeepsTheStateAndEqualsParametersThatHadNoGradientYet) {
  for (const int32_t flags : {0, +MUON_OPTIMIZER_CALLER_WORKSPACE}) {
    Scenario scenario = small_model(3);
    scenario.steps = 3;
    scenario.optimizer_flags = flags;
    scenario.groups[0].momentum_form = MUON_MOMENTUM_BIAS_CORRECTED;
    scenario.edit_grad = [](int step, int param, Values& grad) {
      if (step == 0 && param > 0) grad.clear();
    };
    std::vector<Record> snapshots(3);
    on_ranks(scenario, [&](Rank& rank) {
      create_first_and_step(rank);
      const muon_optimizer_desc rest = rest_of(rank);
      check(muon_optimizer_extend(rank.optimizer.get(), &rest));
      if (flags != 0) rank.lend_workspace();
      for (int step = 1; step < 3; ++step) {
        rank.prepare(step);
        check(rank.step());
      }
      snapshots[rank.rank] = rank.snapshot();
    });
    EXPECT_EQ(compare_bits(scenario, {gather(scenario, snapshots)}, run(unsharded(scenario))), "");
  }
}

TEST(Extend, ThatFailsOnOneRankLeavesAllAsTheyWere) {
  on_ranks(small_model(), [](Rank& rank) {
    create_first_and_step(rank);
    const Record before = rank.snapshot();
    const muon_optimizer_desc rest = rest_of(rank);
    if (rank.rank == 1) rank.params[1].name = "layers.0.up";
    EXPECT_TRUE(refused(muon_optimizer_extend(rank.optimizer.get(), &rest), {"layers.0.up"}));
    if (rank.rank == 1) rank.params[1].name = "other";
    EXPECT_TRUE(failed(muon_optimizer_extend(rank.optimizer.get(), &rest), MUON_ERROR_MISMATCH));
    EXPECT_EQ(rank.snapshot(), before);
    rank.prepare(1);
    check(rank.step());
  });
}

TEST(Extend, RetiresOldBucketHandles) {
  on_ranks(small_model(1), [](Rank& rank) {
    create_first_and_step(rank);
    const Handle<muon_bucket> old = rank.bucket(0);
    const muon_optimizer_desc rest = rest_of(rank);
    check(muon_optimizer_extend(rank.optimizer.get(), &rest));
    const auto desc = initial(muon_collective_desc_init);
    muon_request* request = nullptr;
    EXPECT_NE(muon_bucket_unshard(old.get(), &desc, &request), MUON_OK);
    EXPECT_NE(std::string(muon_last_error()).find("extend"), std::string::npos);
  });
}

TEST(State, CopiedThroughTheAbiResumesBitForBit) {
  on_ranks(small_model(), [](Rank& rank) {
    Rank resumed(rank.scenario, rank.backend, rank.mesh);
    check(rank.create());
    check(resumed.create());
    rank.prepare(0);
    check(rank.step());

    for (int param = 0; param < 3; ++param) {
      resumed.local(param, MUON_ROLE_WEIGHT).write(rank.read(param, MUON_ROLE_WEIGHT));
      for (const muon_role role : {MUON_ROLE_MOMENTUM, MUON_ROLE_VARIANCE}) {
        const Values values = rank.read(param, role);
        auto state = initial(muon_tensor_init);
        const muon_status status =
            muon_optimizer_get_state(resumed.optimizer.get(), param, role, &state);
        ASSERT_EQ(status, values.empty() ? MUON_ERROR_INVALID_ARGUMENT : MUON_OK);
        std::copy(values.begin(), values.end(), static_cast<float*>(state.data));
      }
    }
    int64_t counts[] = {1, -1, 1};
    EXPECT_TRUE(refused(muon_optimizer_set_step_counts(resumed.optimizer.get(), counts, 3)));
    EXPECT_TRUE(refused(muon_optimizer_get_step_counts(rank.optimizer.get(), counts, 2)));
    check(muon_optimizer_get_step_counts(rank.optimizer.get(), counts, 3));
    check(muon_optimizer_set_step_counts(resumed.optimizer.get(), counts, 3));

    for (Rank* each : {&rank, &resumed}) {
      each->prepare(1);
      check(each->step());
    }
    EXPECT_EQ(resumed.snapshot(), rank.snapshot());
  });
}

TEST(CallersWorkspace, MustBeSetLargeEnoughAndAlignedOnEveryRank) {
  on_ranks(small_model(), [](Rank& rank) {
    rank.desc.flags = MUON_OPTIMIZER_CALLER_WORKSPACE;
    muon_optimizer* optimizer = nullptr;
    check(muon_optimizer_create(rank.mesh, &rank.desc, &optimizer));
    rank.optimizer.reset(optimizer);
    const int64_t bytes = rank.info().workspace_bytes;
    const FencedBuffer buffer(rank.backend, bytes + 16);
    EXPECT_TRUE(refused(muon_optimizer_set_workspace(optimizer, buffer.data(), bytes - 1),
                        {std::to_string(bytes)}));
    EXPECT_TRUE(
        refused(muon_optimizer_set_workspace(optimizer, buffer.data() + 16, bytes), {"256"}));
    EXPECT_TRUE(refused(muon_optimizer_set_workspace(optimizer, nullptr, bytes)));

    const Record before = rank.snapshot();
    rank.prepare(0);
    EXPECT_TRUE(failed(rank.step(), MUON_ERROR_INVALID_STATE, {"workspace"}));
    EXPECT_EQ(rank.snapshot(), before);
    for (int step = 0; step < 2; ++step) {
      rank.lend_workspace();
      rank.prepare(step);
      check(rank.step());
    }
  });
}

TEST(Optimizer, TakesEmptyModelsEmptyTensorsAndScalars) {
  Scenario scenario = small_model();
  scenario.params = {{.name = "scalar", .group = 1}, {"1x1", {1, 1}, {shard(0)}}};
  EXPECT_EQ(verify(scenario), "");
  scenario.params.push_back({"empty", {0, 4}, {shard(0)}});
  EXPECT_EQ(run(scenario).params[1].count, 2);
  scenario.params.clear();
  EXPECT_EQ(verify(scenario), "");
}

TEST(Optimizer, OnEachPipelineStageWorksWithoutTheOthers) {
  on_ranks({.axes = {{"stage", 2}, {"dp", 2}}}, [](Rank& outer) {
    Scenario scenario = small_model();
    scenario.params.resize(2 + outer.rank / 2);
    scenario.steps = 1 + 2 * (outer.rank / 2);
    const Handle<muon_mesh> stage = derive_mesh(outer.mesh, {.select = {"dp"}});
    Rank rank(scenario, outer.backend, stage.get());
    check(rank.create());
    for (int step = 0; step < scenario.steps; ++step) {
      rank.prepare(step);
      check(rank.step());
    }
    const Values expected = run(unsharded(scenario)).params[0].weight;
    const auto own = expected.begin() + 24 * rank.rank;
    EXPECT_EQ(rank.read(0, MUON_ROLE_WEIGHT), Values(own, own + 24));
  });
}

TEST(Handles, MayBeDestroyedInAnyOrder) {
  const Scenario scenario = unsharded(small_model());
  Backend host;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    muon_mesh* mesh = nullptr;
    check(muon_mesh_create(nullptr, &mesh));
    Rank rank(scenario, host, mesh);
    check(rank.create());
    rank.prepare(0);
    Handle<muon_bucket> bucket = rank.bucket(0);
    muon_step* step = nullptr;
    check(muon_step_begin(rank.optimizer.get(), &rank.step_desc, &step));
    for (const int which : Random{seed}.permutation(4)) {
      if (which == 0) muon_mesh_destroy(mesh);
      if (which == 1) rank.optimizer.reset();
      if (which == 2) bucket.reset();
      if (which == 3) check(muon_step_wait(Handle<muon_step>(step).get()));
    }
    EXPECT_FALSE(rank.local(0, MUON_ROLE_WEIGHT).is_unchanged());
  }
}

TEST(Handles, ThatAreNullOrOfAnotherKindAreRefused) {
  on_ranks(small_model(1), [](Rank& rank) {
    check(rank.create());
    const Handle<muon_bucket> bucket = rank.bucket(0);
    for (const bool null : {true, false}) {
      auto* mesh = null ? nullptr : reinterpret_cast<muon_mesh*>(bucket.get());
      auto* optimizer = null ? nullptr : reinterpret_cast<muon_optimizer*>(rank.mesh);
      auto* step = null ? nullptr : reinterpret_cast<muon_step*>(rank.optimizer.get());
      auto mesh_info = initial(muon_mesh_info_init);
      auto bucket_info = initial(muon_bucket_info_init);
      int32_t done = 0;
      EXPECT_TRUE(refused(muon_mesh_get_info(mesh, &mesh_info), {"mesh"}));
      EXPECT_TRUE(refused(muon_mesh_abort(mesh), {"mesh"}));
      EXPECT_TRUE(refused(muon_optimizer_step(optimizer, &rank.step_desc, nullptr), {"optimizer"}));
      EXPECT_TRUE(refused(muon_optimizer_extend(optimizer, &rank.desc), {"optimizer"}));
      EXPECT_TRUE(refused(muon_step_wait(step), {"step"}));
      EXPECT_TRUE(refused(muon_request_query(reinterpret_cast<muon_request*>(step), 0, &done)));
      EXPECT_TRUE(
          refused(muon_bucket_get_info(reinterpret_cast<muon_bucket*>(step), &bucket_info)));
    }
    muon_optimizer* created = nullptr;
    EXPECT_TRUE(refused(muon_optimizer_create(rank.mesh, nullptr, &created)));
    EXPECT_TRUE(refused(muon_optimizer_create(rank.mesh, &rank.desc, nullptr)));
    EXPECT_TRUE(refused(muon_optimizer_get_info(rank.optimizer.get(), nullptr)));
    EXPECT_TRUE(refused(muon_optimizer_get_plan_json(rank.optimizer.get(), nullptr)));
    EXPECT_TRUE(refused(muon_optimizer_step(rank.optimizer.get(), nullptr, nullptr)));
    EXPECT_TRUE(refused(muon_step_begin(rank.optimizer.get(), &rank.step_desc, nullptr)));
  });
  muon_mesh_destroy(nullptr);
  muon_optimizer_destroy(nullptr);
  muon_bucket_destroy(nullptr);
  muon_step_destroy(nullptr);
  muon_request_destroy(nullptr);
}

}  // namespace
}  // namespace muon::test

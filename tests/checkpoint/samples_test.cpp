// Checkpoints that releases wrote, which every later library must read. They hold values that a
// formula gives, so no change to the arithmetic or to the random numbers of the tests outdates
// them.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>

#include "tests/checkpoint/calls.hpp"
#include "tests/checkpoint/scratch.hpp"

namespace muon::test {
namespace {

// Saves for test_safetensors.py, which runs this test with the variable set. Otherwise it loads
// what release 1.0 saved.
TEST(Samples, TheFirstHoldsItsKnownValues) {
  const char* target = std::getenv("MUON_SAVE_SAMPLE");
  Scenario scenario{.axes = {{"dp", target != nullptr ? 2 : 3}},
                    .params = {{.name = "größe \"1\"", .shape = {5, 3}, .placements = {shard(1)}},
                               {.name = "half",
                                .shape = {3, 3},
                                .placements = {shard(0)},
                                .weight_dtype = MUON_DTYPE_BF16,
                                .state_dtype = MUON_DTYPE_F16},
                               {.name = "bias", .shape = {7}, .group = 1}},
                    .groups = {default_group(), preset_group(MUON_PRESET_ADAMW)}};
  for (Param& param : scenario.params) param.flags = MUON_PARAM_CALLER_STATE;
  // Element i of the tensor with role r is i + 32 r.
  const auto known = [&](const muon_tensor& tensor) {
    Values values(scenario.initial_weight(tensor.param).size());
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<double>(i) + 32 * tensor.role;
    return values;
  };
  on_ranks(scenario, [&](Rank& rank) {
    std::erase_if(rank.tensors, [](const auto& tensor) { return tensor.role == MUON_ROLE_GRAD; });
    const std::string path = target != nullptr ? target : MUON_SAMPLES "/version-1";
    const muon_checkpoint_desc desc = describe_checkpoint(rank, path);
    if (target == nullptr) check(load(rank, desc));
    const Record loaded = rank.snapshot();

    for (const muon_tensor& one : rank.tensors) rank.local(one.param, one.role).scatter(known(one));
    const std::array<int64_t, 3> counts = {7, 8, 9};
    check(muon_optimizer_set_step_counts(rank.optimizer.get(), counts.data(), 3));
    if (target != nullptr) return check(save(rank, desc));
    EXPECT_EQ(loaded, rank.snapshot());
  });
}

// Every algorithm and state tensor of release 1.1. The neurons of `stack` are sharded with it, and
// are the columns of each of its sections.
Scenario model_of_1_1(const std::vector<Axis>& axes, const std::vector<Placement>& placements) {
  Scenario scenario{.axes = axes, .groups = {}};
  const auto add = [&](Param param, int32_t preset) {
    param.placements = placements;
    param.group = static_cast<int32_t>(scenario.groups.size());
    scenario.params.push_back(param);
    scenario.groups.push_back(preset_group(preset));
    scenario.groups.back().lr = 0.02;
  };
  add({"muon", {4, 6}}, MUON_PRESET_TORCH);
  add({"adamw", {3, 2}}, MUON_PRESET_ADAMW);
  add({"normuon", {5, 3}}, MUON_PRESET_NORMUON);
  add({"adamuon", {3, 5}}, MUON_PRESET_TIMM_ADAMUON);
  add({"dion2", {8, 9}}, MUON_PRESET_DION2);
  add({"dion3", {8, 3}}, MUON_PRESET_DION3);
  add({"lion", {2, 3}}, MUON_PRESET_LION);
  add({.name = "stack", .shape = {3, 5, 4}, .view = {.batch = {0}, .sections = {3, 2}}},
      MUON_PRESET_EMERGING_NORMUON);
  add({.name = "half",
       .shape = {4, 3},
       .flags = MUON_PARAM_MASTER_WEIGHTS,
       .weight_dtype = MUON_DTYPE_BF16,
       .state_dtype = MUON_DTYPE_BF16},
      MUON_PRESET_NORMUON);
  return scenario;
}

// Each value is positive and exact in bf16, except that a master is a little above its weight.
ParamState state_of_1_1(const Scenario& scenario, int param) {
  ParamState state{.count = 11 + param};
  const auto fill = [&](muon_role role) {
    const int64_t start = 53 * param + 19 * role;
    for (int64_t i = 0; i < product(layout_of(scenario, param, role).shape); ++i) {
      state.of(role).push_back(static_cast<double>(1 + (start + 37 * i * i + 11 * i) % 251) / 256);
    }
  };
  fill(MUON_ROLE_WEIGHT);
  for (const muon_state_info& info : scenario.states(param)) fill(info.role);
  for (size_t i = 0; i < state.master.size(); ++i) state.master[i] = state.weight[i] * 1025 / 1024;
  return state;
}

void save_as_1_1(const std::string& path) {
  Scenario scenario = model_of_1_1({{"dp", 2}}, {shard(0)});
  std::vector<int64_t> counts;
  for (Param& param : scenario.params) {
    param.flags |= MUON_PARAM_CALLER_STATE;
    counts.push_back(state_of_1_1(scenario, param.group).count);
  }
  on_ranks(scenario, [&](Rank& rank) {
    for (const muon_tensor& tensor : rank.tensors) {
      if (tensor.role == MUON_ROLE_GRAD) continue;
      ParamState state = state_of_1_1(scenario, tensor.param);
      rank.local(tensor.param, tensor.role).scatter(state.of(tensor.role));
    }
    check(muon_optimizer_set_step_counts(rank.optimizer.get(), counts.data(),
                                         static_cast<int32_t>(counts.size())));
    check(save(rank, describe_checkpoint(rank, path)));
  });
}

// `stepped` must be what the fp64 formulas make of `state` in the scenario's first step.
void expect_step_from(ParamState state, ParamState stepped, const Scenario& scenario, int param) {
  const muon_role exact = state.master.empty() ? MUON_ROLE_WEIGHT : MUON_ROLE_MASTER;
  const Values before = state.of(exact);
  ++state.count;
  Values weight = before;
  apply_rule(scenario, param, scenario.group_of(param), scenario.grad(0, param), Arithmetic::kFp64,
             weight, state);
  EXPECT_EQ(stepped.count, state.count);
  EXPECT_LT(distance(stepped.of(exact), weight), 1e-3 * distance(before, weight));
  for (const muon_state_info& info : states_of(scenario.group_of(param).algorithm)) {
    const bool narrow =
        info.dtype != MUON_DTYPE_F32 && scenario.params[param].state_dtype != MUON_DTYPE_F32;
    EXPECT_LT(relative_error(stepped.of(info.role), state.of(info.role)), narrow ? 0x1p-8 : 1e-5)
        << info.name;
  }
}

void expect_state_of_1_1(const std::string& path, const Scenario& scenario) {
  std::vector<Record> loaded(scenario.num_ranks());
  std::vector<Record> stepped(scenario.num_ranks());
  on_ranks(scenario, [&](Rank& rank) {
    check(load(rank, describe_checkpoint(rank, path)));
    loaded[rank.rank] = rank.snapshot();
    check(rank.step());
    stepped[rank.rank] = rank.snapshot();
  });
  std::vector<ParamState> found = gather(scenario, loaded);
  const std::vector<ParamState> next = gather(scenario, stepped);
  for (int param = 0; param < std::ssize(found); ++param) {
    SCOPED_TRACE(scenario.params[param].name + " of " + describe(scenario));
    ParamState known = state_of_1_1(scenario, param);
    EXPECT_EQ(found[param].count, known.count);
    EXPECT_EQ(found[param].weight, known.weight);
    for (const muon_state_info& info : scenario.states(param)) {
      EXPECT_EQ(found[param].of(info.role), known.of(info.role)) << info.name;
    }
    expect_step_from(known, next[param], scenario, param);
  }
}

TEST(Samples, TheSecondHoldsEveryRulesStateAndStepsOnAsTheFormulasDo) {
  for (const Scenario& scenario : {model_of_1_1({{"dp", 3}}, {shard(1)}),
                                   model_of_1_1({{"dp", 3}}, {shard(0)}), model_of_1_1({}, {})}) {
    expect_state_of_1_1(MUON_SAMPLES "/version-1.1", scenario);
  }
}

// With the variable set, this is how version-1.1 was made.
TEST(Samples, ThisLibrarySavesTheSameState) {
  const Scratch folder;
  const char* target = std::getenv("MUON_SAVE_SAMPLE");
  const std::string path = target != nullptr ? target : folder.path();
  save_as_1_1(path);
  expect_state_of_1_1(path, model_of_1_1({}, {}));
}

}  // namespace
}  // namespace muon::test

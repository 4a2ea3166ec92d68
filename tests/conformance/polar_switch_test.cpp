// Polar Switch: its range, its margin, and the options that it refuses.
#include "tests/conformance/orthogonalizer.hpp"

namespace muon::test {
namespace {

// Its published range, which does not rest on the reference's copy of the coefficients.
TEST(PolarSwitch, TakesEverySingularValueFromAThousandthToNearOne) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    for (int power = 0; power <= 36; ++power) {
      const double value = 0.001 * std::pow(1.2, power);  // Up to 0.709.
      const Values result = orthogonalize({2, 2, {value, 0, 0, std::sqrt(1 - value * value)}},
                                          group_with(MUON_TABLE_POLAR_SWITCH), MUON_DTYPE_F32);
      EXPECT_NEAR(result[0], 0.989, 0.118) << value;
      EXPECT_NEAR(result[3], 0.989, 0.118) << value;
    }
  });
}

// A constant matrix has a singular value of 1, and all its elements round the same way: in bf16
// these grow by 0.39%, which is past the margin. The second direction sits on the first pass's
// steepest peak.
TEST(PolarSwitch, KeepsItsMarginWhereEveryElementRoundsAlike) {
  REQUIRE_RANKS(2);
  for (const muon_strategy strategy : {MUON_STRATEGY_AUTO, MUON_STRATEGY_DISTRIBUTED_GRAM}) {
    Scenario scenario{.axes = small_mesh(),
                      .groups = {group_with(MUON_TABLE_POLAR_SWITCH)},
                      .buckets = {{.patterns = {"*"}, .strategy = strategy}},
                      .steps = 1,
                      .precision = MUON_DTYPE_F16,
                      .weight_deviation = 0};
    scenario.groups[0].momentum = 0;
    scenario.groups[0].lr = 1;
    for (int i = 0; i < 24; ++i) {
      const Shape shape{2 + 2 * (i % 11), i < 2 ? 40000 : 24 + 2 * i};
      scenario.params.push_back({"w" + std::to_string(i), shape, {shard(1)}});
    }
    scenario.edit_grad = [&](int, int param, Values& grad) {
      const int64_t columns = scenario.params[param].shape[1];
      for (int64_t i = 0; i < std::ssize(grad); ++i) {
        const double sign = (i / columns + i) % 2 == 0 ? 1 : -1;
        grad[i] = round_to(MUON_DTYPE_F32, 1.00391 + param % 2 * 0.033 * sign);
      }
    };
    const Results exact = run_reference(scenario);
    const Results found = run_on_target(scenario);
    for (int param = 0; param < std::ssize(scenario.params); ++param) {
      EXPECT_LE(error_of_change(scenario, param, found, exact), 0.4)
          << "parameter " << param << ", strategy " << strategy;
    }
  }
}

TEST(PolarSwitch, FollowsTheReferenceWithFactorsOnTheNormAndOnEachPass) {
  Scenario scenario{.axes = small_mesh(),
                    .params = {{"wide", {20, 70}, {shard(0)}}, {"square", {33, 33}, {shard(1)}}},
                    .groups = {group_with(MUON_TABLE_POLAR_SWITCH, 1, 1.05)}};
  scenario.groups[0].norm_factor = 1.02;
  scenario.groups[0].eps = 0.5;
  scenario.groups[0].norm = MUON_NORM_ADD;
  EXPECT_TRUE(conforms(scenario));
}

TEST(PolarSwitch, RefusesAllThatCouldTakeASingularValuePastOne) {
  const auto expect_refusal = [](const char* cause, const std::function<void()>& call) {
    try {
      call();
      ADD_FAILURE() << cause << " is accepted";
    } catch (const std::runtime_error& error) {
      const std::string text = error.what();
      EXPECT_TRUE(text.find("Polar Switch") != text.npos && text.find(cause) != text.npos) << text;
    }
  };
  const auto expect_refused = [&](const char* cause, const muon_group_desc& group,
                                  muon_dtype precision) {
    Scenario scenario{.params = {{"w", {4, 6}}}, .groups = {group}, .precision = precision};
    expect_refusal(cause, [&] { run_on_target(scenario); });
    scenario.groups = {default_group()};
    scenario.edit_groups = [&](int, std::vector<muon_group_desc>& groups) { groups[0] = group; };
    expect_refusal(cause, [&] { run_on_target(scenario); });
    expect_refusal(cause, [&] {
      on_one_rank([&](const Orthogonalizer& run) { run({1, 2, {3, 4}}, group, precision); });
    });
  };
  muon_group_desc group = group_with(MUON_TABLE_POLAR_SWITCH);
  expect_refused("bf16", group, MUON_DTYPE_BF16);
  expect_refused("safety_factor", group_with(MUON_TABLE_POLAR_SWITCH, 5, 0.999), MUON_DTYPE_F32);
  group.norm_factor = 0.999;
  expect_refused("norm_factor", group, MUON_DTYPE_F32);
  group.norm_factor = 1;
  while (++group.preconditioning <= MUON_PRECONDITION_SCHATTEN) {
    expect_refused("preconditioning", group, MUON_DTYPE_F32);
  }
}

}  // namespace
}  // namespace muon::test

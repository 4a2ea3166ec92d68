// Unsharding weights and reducing gradients, for every placement.
#include "tests/support/collectives.hpp"
#include "tests/conformance/suite.hpp"
#include "tests/support/generator.hpp"

namespace muon::test {
namespace {

testing::AssertionResult moves_right(const Scenario& scenario, const CollectiveOptions& options) {
  const std::string findings = verify_collectives(scenario, target().backend, options);
  return findings.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << findings;
}

TEST(Collectives, EachPlacementUnshardsAndReducesAloneInEveryWireType) {
  REQUIRE_RANKS(3);
  for (const Placement& placement :
       {replicate(), shard(0), shard(1), strided_shard(0, 2), owned(2), flat({0, 11, 11, 42})}) {
    for (const muon_dtype wire : kPrecisions) {
      EXPECT_TRUE(
          moves_right({.axes = {{"dp", 3}}, .params = copies_of({"w", {6, 7}, {placement}}, 2)},
                      {.wire = wire, .reduction = MUON_REDUCE_SUM}));
    }
  }
}

TEST(Collectives, OneBucketMayMixOwnersAndPlacements) {
  REQUIRE_RANKS(4);
  const Scenario scenario{.axes = {{"dp", 4}},
                          .params = {{"a", {6, 7}, {owned(0)}},
                                     {"b", {3, 9}, {owned(3)}},
                                     {"c", {5, 5}, {owned(3)}},
                                     {"d", {5, 4}, {shard(0)}},
                                     {"e", {2, 3}}},
                          .buckets = {{.patterns = {"*"}}}};
  EXPECT_TRUE(moves_right(scenario, {.reduction = MUON_REDUCE_MEAN}));
  EXPECT_TRUE(moves_right(scenario, {.reduction = MUON_REDUCE_SUM}));
}

TEST(Collectives, OverTheDataParallelAxesGiveEachRankItsTensorParallelSlice) {
  REQUIRE_RANKS(8);
  const Scenario scenario{
      .axes = {{"replicate", 2}, {"shard", 2}, {"tp", 2}},
      .params = {{"columns", {7, 10}, {replicate(), shard(0), shard(1)}},
                 {"rows", {12, 5}, {replicate(), strided_shard(0, 2), shard(0)}},
                 {"owned", {7, 10}, {replicate(), owned(1), shard(1)}},
                 {"norm", {7, 2}}}};
  EXPECT_TRUE(moves_right(scenario, {.axes = {"replicate", "shard"}}));
}

TEST(Collectives, WorkOnRandomLayouts) {
  const GeneratorOptions options{.max_ranks = std::min(8, target().backend.max_ranks()),
                                 .uneven_replicas = false};
  for (int i = 0; i < target().random_scenarios / 5; ++i) {
    ASSERT_TRUE(moves_right(random_scenario(30000 + i, options), {.reduction = i % 2}));
  }
}

}  // namespace
}  // namespace muon::test

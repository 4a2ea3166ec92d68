#include "tests/support/examples.hpp"

namespace muon::test {
namespace {

Scenario transformer_on(const std::vector<Axis>& axes, const std::vector<Placement>& placements) {
  Scenario scenario{.axes = axes,
                    .params = {{.name = "embedding", .shape = {50, 16}, .group = 1},
                               {"qkv", {48, 16}},
                               {"out", {16, 16}},
                               {"up", {67, 16}},
                               {"down", {16, 67}},
                               {"router", {3, 16}},
                               {.name = "norm", .shape = {16}, .group = 1}},
                    .groups = {preset_group(MUON_PRESET_TORCH), preset_group(MUON_PRESET_ADAMW)},
                    .steps = 10,
                    .bucket_bytes = 2048};
  for (Param& param : scenario.params) param.placements = placements;
  return scenario;
}

}  // namespace

std::vector<Scenario> data_parallel_scenarios() {
  constexpr double kFast = 1e15;  // So that replicas divide even these small matrices.
  return {transformer_on({{"shard", 3}}, {shard(0)}),
          transformer_on({{"replicate", 2, kFast}, {"shard", 2}}, {replicate(), shard(0)}),
          transformer_on({{"replicate", 2, kFast}, {"shard", 4}}, {replicate(), shard(0)}),
          transformer_on({{"replicate", 3, kFast}}, {replicate()})};
}

Scenario two_sub_meshes() {
  return {.axes = {{"row", 2}, {"column", 2}},
          .params = {{"across", {10, 6}, {replicate(), shard(0)}},
                     {"down", {10, 6}, {shard(0), replicate()}}},
          .buckets = {{.patterns = {"across"}, .owners = {1}, .axes = {"column"}},
                      {.patterns = {"down"}, .owners = {1}, .axes = {"row"}}}};
}

std::string check_two_sub_meshes(const Results& results) {
  // The sub-meshes are {0, 1} and {2, 3} across, and {0, 2} and {1, 3} down.
  const std::vector<int32_t> owners[] = {{1, 2}, {1, 3}, {3, 2}, {3, 3}};
  const int64_t matrices[] = {0, 1, 1, 2};
  std::string findings;
  for (int rank = 0; rank < 4; ++rank) {
    const RankReport& report = results.ranks.at(rank);
    const std::string subject = "rank " + std::to_string(rank);
    if (report.owner_ranks != owners[rank]) findings += subject + " has the wrong owners\n";
    if (report.num_matrices != matrices[rank]) findings += subject + " has the wrong work\n";
    if (report.num_exchanges != 4) findings += subject + " lacks two exchanges for each bucket\n";
  }
  return findings;
}

}  // namespace muon::test

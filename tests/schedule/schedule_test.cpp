// Schedules are free of races and deadlocks, need each of their waits, and overlap their buckets.
#include <gtest/gtest.h>

#include <ranges>

#include "src/plan/pipeline.hpp"
#include "src/schedule/step_schedule.hpp"
#include "tests/schedule/footprint.hpp"
#include "tests/schedule/matching.hpp"
#include "tests/schedule/race_checker.hpp"
#include "tests/schedule/shuffled_device.hpp"
#include "tests/schedule/timeline.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/generator.hpp"

namespace muon::test {
namespace {

constexpr int32_t kLayers = 9;  // More than twice round the ring.

// One bucket for each layer, in which each of the four ranks owns a matrix.
Scenario layers_on_hsdp() {
  Scenario scenario{.axes = {{"replicate", 2}, {"shard", 2}},
                    .optimizer_flags = MUON_OPTIMIZER_CALLER_WORKSPACE};
  for (int i = 0; i < kLayers; ++i) {
    const std::string name = std::to_string(i);
    scenario.params.push_back({name, {4, 5 + i, 8}, {replicate(), shard(2)}, {.batch = {0}}});
    scenario.buckets.push_back({.patterns = {name}, .strategy = MUON_STRATEGY_OWNER});
  }
  return scenario;
}

std::vector<Schedule> schedules_of(const Plan& plan, bool early = false) {
  std::vector<Schedule> schedules;
  for (int32_t rank = 0; rank < plan.num_ranks(); ++rank) {
    StepShape shape = default_step_shape(plan, rank);
    shape.early = early;
    schedules.push_back(make_step_schedule(plan, rank, shape));
  }
  return schedules;
}

// The most lanes of any Newton-Schulz operation on the first rank.
int64_t most_lanes(const Scenario& scenario, muon_device device) {
  const std::vector<Schedule> schedules = schedules_of(*plan_of(scenario, device));
  int64_t lanes = 0;
  for (const Operation& operation : schedules.front().operations) {
    if (const auto* work = std::get_if<Orthogonalize>(std::get_if<Work>(&operation.action))) {
      lanes = std::max(lanes, work->lanes);
    }
  }
  return lanes;
}

TEST(Replicas, OnAGpuRepeatAMatrixInTheSameBatchOrInNone) {
  Scenario scenario{.axes = {{"replicate", 2, 1}, {"shard", 2}},
                    .params = {{"stack", {8, 16, 32}, {replicate(), shard(1)}, {.batch = {0}}},
                               {"other", {2, 16, 32}, {owned(0), shard(1)}, {.batch = {0}}}},
                    .buckets = {{.patterns = {"*"}}}};
  // Only the first replica has the other stack, whose matrix must not join the four.
  EXPECT_EQ(most_lanes(scenario, MUON_DEVICE_CUDA), 4);
  EXPECT_EQ(most_lanes(scenario, MUON_DEVICE_CPU), 5);
  scenario.params.pop_back();
  scenario.params.front().strategy = MUON_STRATEGY_DUPLICATED;
  EXPECT_EQ(most_lanes(scenario, MUON_DEVICE_CUDA), 1);
  EXPECT_EQ(most_lanes(scenario, MUON_DEVICE_CPU), 8);
}

TEST(Replicas, OfADistributedGramTakeOneReplicasSums) {
  Scenario scenario{.axes = {{"replicate", 2}, {"shard", 2}},
                    .params = {{"w", {8, 32}, {replicate(), shard(1)}}}};
  scenario.params.front().strategy = MUON_STRATEGY_DISTRIBUTED_GRAM;
  const Schedule schedule = schedules_of(*plan_of(scenario, MUON_DEVICE_CUDA)).back();
  int sums = 0;
  for (auto operation = schedule.operations.begin(); operation != schedule.operations.end();
       ++operation) {
    if (!operation->name.starts_with("sum")) continue;
    const auto& next = std::get<Collect>((operation + 1)->action);
    EXPECT_EQ(next.kind, CollectiveKind::kBroadcast);
    EXPECT_EQ(schedule.subgroups[next.subgroup], (std::vector<int32_t>{1, 3}));
    ++sums;
  }
  EXPECT_GE(sums, 2);
}

TEST(RaceChecker, PassesRandomLayoutsOnBothDevices) {
  EXPECT_EQ(check_schedules(layers_on_hsdp(), MUON_DEVICE_CPU), "");
  for (uint64_t seed = 0; seed < series_length(200); ++seed) {
    const bool cuda = seed % 2 == 1;
    const Scenario scenario = random_scenario(
        seed,
        {.precision = cuda ? MUON_DTYPE_F16 : MUON_DTYPE_F32, .rare_features = seed % 3 == 0});
    ASSERT_EQ(check_schedules(scenario, cuda ? MUON_DEVICE_CUDA : MUON_DEVICE_CPU), "");
  }
}

TEST(RaceChecker, FailsWhenAnyOneWaitIsRemoved) {
  int removed = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const Scenario scenario = seed < 2 ? layers_on_hsdp() : random_scenario(seed);
    const auto plan = plan_of(scenario, MUON_DEVICE_CUDA);
    const bool early = seed % 2 == 1;
    Schedule schedule = schedules_of(*plan, early).back();
    for (Operation& operation : schedule.operations) {
      if (operation.waits_for == kNone) continue;
      const int32_t awaited = std::exchange(operation.waits_for, kNone);
      const Timeline timeline =
          early ? timeline_of(schedule, 1, plan->buckets) : timeline_of(schedule, 1);
      EXPECT_NE(Clocks(timeline).find_race(), "") << operation.name << " in " << describe(scenario);
      operation.waits_for = awaited;
      ++removed;
    }
  }
  EXPECT_GT(removed, 200);
}

TEST(RaceChecker, FailsWhenTheCallersStreamIsNotJoined) {
  const auto plan = plan_of(layers_on_hsdp(), MUON_DEVICE_CUDA);
  for (const Event::Kind kind : {Event::Kind::kRecord, Event::Kind::kWait}) {
    Timeline timeline = timeline_of(schedules_of(*plan)[0], 2);
    // Without its records nothing follows the caller; without its waits the caller follows nothing.
    std::erase_if(timeline, [&](const Event& e) { return e.stream == kCaller && e.kind == kind; });
    EXPECT_NE(Clocks(timeline).find_race(), "");
  }
}

TEST(RaceChecker, FailsWhenAnyDeclaredWriteIsDropped) {
  const auto plan = plan_of(layers_on_hsdp(), MUON_DEVICE_CPU);
  Schedule schedule = schedules_of(*plan)[0];
  for (Operation& operation : schedule.operations) {
    if (operation.writes.back().bytes == 0) continue;
    const std::vector<Range> declared = std::exchange(operation.writes, {});
    EXPECT_NE(check_footprints(*plan, schedule), "") << operation.name;
    operation.writes = declared;
  }
  schedule.workspace_bytes -= kAlignment;
  EXPECT_NE(check_footprints(*plan, schedule).find("outside the workspace"), std::string::npos);
}

TEST(RaceChecker, FailsWhenOneRanksCommunicationDiffersInSizeOrOrder) {
  Scenario scenario = layers_on_hsdp();
  // Now all four ranks take part in every transfer, so no two can change places.
  scenario.axes = {{"replicate", 1}, {"shard", 4}};
  const std::vector<Schedule> good = schedules_of(*plan_of(scenario, MUON_DEVICE_CPU));
  size_t previous = 0;
  for (size_t i = 0; i < good[1].operations.size(); ++i) {
    if (good[1].operations[i].stream != Stream::kTransfer) continue;
    std::vector<Schedule> resized = good;
    auto& action = resized[1].operations[i].action;
    if (auto* exchange = std::get_if<Exchange>(&action)) exchange->sends.back().bytes += 4;
    if (auto* collect = std::get_if<Collect>(&action)) collect->data.bytes += 8;
    EXPECT_NE(check_communication(resized), "");

    if (previous != 0) {
      std::vector<Schedule> reordered = good;
      std::swap(reordered[1].operations[i], reordered[1].operations[previous]);
      EXPECT_NE(check_communication(reordered), "");
    }
    previous = i;
  }
}

TEST(RaceChecker, FailsWhenReplicasDisagreeOnWhatEachShares) {
  std::vector<Schedule> schedules = schedules_of(*plan_of(layers_on_hsdp(), MUON_DEVICE_CPU));
  const auto share = std::ranges::find_if(schedules[1].operations, [](const Operation& each) {
    return each.name.starts_with("share b");
  });
  ASSERT_NE(share, schedules[1].operations.end());
  ++std::get<Collect>(share->action).counts[0];
  --std::get<Collect>(share->action).counts[1];
  EXPECT_NE(check_communication(schedules), "");
}

// The order that one run of a schedule guarantees.
struct OneStep {
  explicit OneStep(const Schedule& schedule)
      : schedule(schedule), timeline(timeline_of(schedule, 1)), clocks(timeline) {}

  [[nodiscard]] size_t find(const char* verb, int32_t bucket) const {
    const auto found = std::ranges::find_if(timeline, [&](const Event& event) {
      return event.name.starts_with(verb) && schedule.operations[event.operation].bucket == bucket;
    });
    if (found == timeline.end()) throw std::runtime_error(concat("no ", verb, " of ", bucket));
    return found - timeline.begin();
  }

  [[nodiscard]] bool concurrent(size_t one, size_t other) const {
    return !clocks.precedes(one, other) && !clocks.precedes(other, one);
  }

  const Schedule& schedule;
  Timeline timeline;
  Clocks clocks;
};

// Six buckets, whose products take a GPU far longer than their transfers within a node.
Scenario large_layers(int32_t ranks) {
  Scenario scenario{.axes = {{"shard", ranks}}, .precision = MUON_DTYPE_F16, .bucket_bytes = 1};
  for (int i = 0; i < 6; ++i) {
    scenario.params.push_back({std::to_string(i), {2, 4096, 4096}, {shard(1)}, {.batch = {0}}});
  }
  return scenario;
}

TEST(Overlap, TheNextBucketArrivesAndTheLastReturnsDuringNewtonSchulz) {
  const auto plan = plan_of(layers_on_hsdp(), MUON_DEVICE_CPU);
  for (const Schedule& schedule : schedules_of(*plan)) {
    const OneStep step(schedule);
    for (int32_t bucket = 0; bucket + 1 < kLayers; ++bucket) {
      EXPECT_TRUE(
          step.clocks.precedes(step.find("gather", bucket), step.find("orthogonalize", bucket)));
      EXPECT_TRUE(
          step.concurrent(step.find("orthogonalize", bucket), step.find("gather", bucket + 1)));
      EXPECT_TRUE(
          step.concurrent(step.find("scatter", bucket), step.find("orthogonalize", bucket + 1)));
      EXPECT_TRUE(
          step.concurrent(step.find("share", bucket), step.find("orthogonalize", bucket + 1)));
      EXPECT_TRUE(
          step.concurrent(step.find("unpack", bucket), step.find("orthogonalize", bucket + 1)));
      if (bucket + 2 == kLayers) continue;
      EXPECT_TRUE(
          step.concurrent(step.find("orthogonalize", bucket), step.find("gather", bucket + 2)));
    }
  }
}

TEST(Overlap, OnAGpuTheNextBucketIsPackedAndTheLastUnpackedDuringNewtonSchulz) {
  for (const int32_t ranks : {1, 2}) {
    const Schedule schedule = schedules_of(*plan_of(large_layers(ranks), MUON_DEVICE_CUDA)).front();
    const OneStep step(schedule);
    const auto beside_products = [&](const char* verb, int32_t bucket) {
      return std::ranges::any_of(std::views::iota(0, 6), [&](int32_t other) {
        return step.concurrent(step.find(verb, bucket), step.find("orthogonalize", other));
      });
    };
    EXPECT_EQ(step.clocks.find_race(), "");
    // Between ranks, the last result returns before the one before it is unpacked.
    for (int32_t bucket = 1; bucket < (ranks == 1 ? 5 : 4); ++bucket) {
      EXPECT_TRUE(beside_products("pack", bucket) && beside_products("unpack", bucket));
      if (ranks == 1) continue;
      EXPECT_TRUE(beside_products("assemble", bucket) && beside_products("split", bucket));
    }
  }
}

// A pipeline stage's optimizer may have all its ranks on any one node.
TEST(Overlap, PackingTakesTheTransferStreamOnAnyOneNodeButNotAcrossASlowNetwork) {
  const auto packs_on = [](const std::vector<int32_t>& nodes) {
    auto description =
        std::make_shared<Description>(*plan_of(large_layers(2), MUON_DEVICE_CUDA)->description);
    description->machine.nodes = nodes;
    description->machine.links.inter_node_bandwidth = 1e9;
    const Schedule schedule = schedules_of(make_plan(description)).front();
    return std::ranges::find(schedule.operations, Phase::kPack, &Operation::phase)->stream;
  };
  EXPECT_EQ(packs_on({0, 0}), Stream::kTransfer);
  EXPECT_EQ(packs_on({1, 1}), Stream::kTransfer);
  EXPECT_EQ(packs_on({0, 1}), Stream::kCompute);
}

TEST(Overlap, ACapTakesAwayTheSecondStageOfALoneGpu) {
  Scenario scenario{.params = {{"a", {32, 32}}, {"b", {32, 32}}}, .bucket_bytes = 1};
  const auto free = plan_of(scenario, MUON_DEVICE_CUDA);
  EXPECT_EQ(free->ring_size, 2);
  scenario.max_workspace_bytes = free->workspace_bytes(0) - 1;
  EXPECT_EQ(plan_of(scenario, MUON_DEVICE_CUDA)->ring_size, 1);
}

TEST(Overlap, ACapShortensTheRingBeforeItCutsAnythingElse) {
  Scenario scenario = layers_on_hsdp();
  const auto free = plan_of(scenario, MUON_DEVICE_CPU);
  scenario.max_workspace_bytes = free->workspace_bytes(0) - 1;
  const auto capped = plan_of(scenario, MUON_DEVICE_CPU);
  EXPECT_EQ(free->ring_size, kLongestRing);
  EXPECT_EQ(capped->ring_size, kLongestRing - 1);
  EXPECT_EQ(capped->workspace_bytes(0), free->workspace_bytes(0) - free->cost(0).stage_bytes);
  Backend backend;
  EXPECT_EQ(verify(scenario, backend), "");
}

TEST(RandomOrders, GiveTheSameBitsWithTheScratchFullOfNan) {
  for (uint64_t seed = 0; seed < series_length(60); ++seed) {
    Scenario scenario = seed < 10 ? layers_on_hsdp() : random_scenario(70000 + seed);
    scenario.optimizer_flags = MUON_OPTIMIZER_CALLER_WORKSPACE;
    scenario.steps = 3;
    ShuffledBackend backend(seed);
    const Results shuffled = run(scenario, backend);
    const Results plain = run(scenario);
    for (size_t i = 0; i < plain.params.size(); ++i) {
      ASSERT_TRUE(all_finite(shuffled.params[i].weight) &&
                  same_bits(shuffled.params[i].weight, plain.params[i].weight))
          << describe(scenario);
    }
  }
}

TEST(RandomOrders, ThatIgnoreTheWaitsGoWrong) {
  ShuffledBackend backend(1, true);
  EXPECT_NE(verify(layers_on_hsdp(), backend), "");
}

// Their plans would differ even if the caller gave them the same rates.
TEST(Digest, TellsRanksOnDifferentDevicesApart) {
  Description on_gpu{.profile = kCudaProfile};
  on_gpu.profile.flops = kCpuProfile.flops;
  EXPECT_NE(digest_of(on_gpu).front().fingerprint, digest_of(Description{}).front().fingerprint);
}

}  // namespace
}  // namespace muon::test

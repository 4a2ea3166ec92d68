#include "src/plan/model.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "src/base/hash.hpp"
#include "src/plan/loads.hpp"
#include "src/plan/pipeline.hpp"

namespace muon {
namespace {

// Where nothing travels, a second stage serves only to pack and unpack beside the products, and the
// shortest ring does without it.
void size_ring(Plan& plan, int32_t longest_ring) {
  const int32_t at_rest = plan.profile.overlaps && longest_ring > kShortestRing ? 2 : 1;
  const int32_t wanted = plan.travels() ? longest_ring : at_rest;
  plan.ring_size = std::clamp(count_of(plan.buckets), 1, wanted);
}

void add_load(const Plan& plan, RankCost& cost, const Load& load) {
  cost.num_matrices += load.num_matrices;
  cost.flops += load.flops;
  for (const Traffic& traffic : {load.gather, load.scatter, load.share}) {
    cost.bytes_sent = checked_add(cost.bytes_sent, traffic.sent.bytes);
    cost.bytes_received = checked_add(cost.bytes_received, traffic.received.bytes);
  }
  cost.bytes_sent = checked_add(cost.bytes_sent, load.summed_bytes);
  cost.bytes_received = checked_add(cost.bytes_received, load.summed_bytes);
  cost.stage_bytes = std::max(cost.stage_bytes, load.stage.bytes());
  int64_t& room = plan.shares_in_scratch ? cost.scratch_bytes : cost.share_bytes;
  room = std::max(room, round_up(load.share_bytes, kAlignment));
  cost.scratch_bytes = std::max(cost.scratch_bytes, load.scratch_bytes);
  cost.aside_bytes =
      std::max({cost.aside_bytes, round_up(load.aside_bytes, kAlignment),
                round_up(load.norms_bytes, kAlignment) + round_up(load.grams_bytes, kAlignment)});
}

class Player {
 public:
  // `record`, if given, gets an entry for each bucket.
  Player(const Plan& plan, std::vector<ModelledBucket>* record)
      : plan_(plan),
        record_(record),
        counter_(plan),
        stages_(plan.ring_size),
        clocks_(plan.classes->size()),
        costs_(plan.classes->size()) {
    for (const auto [move, bucket] : pipeline_of(count_of(plan.buckets), plan.ring_size, false)) {
      play(move, bucket);
    }
  }

  std::vector<RankCost> take_costs() { return std::move(costs_); }

  [[nodiscard]] double seconds() const {
    double last = 0;
    for (const Clock& clock : clocks_) last = std::max({last, clock.compute, clock.link});
    return last;
  }

 private:
  // When each of a rank's streams is free.
  struct Clock {
    double compute = 0;
    double link = 0;
  };

  struct ModelledStage {
    std::vector<Load> loads;
    ModelledBucket bucket;
  };

  void play(Move move, int32_t index) {
    ModelledStage& stage = stages_[index % plan_.ring_size];
    ModelledBucket& bucket = stage.bucket;
    const double latency = plan_.description->machine.links.latency_seconds;
    switch (move) {
      case Move::kSend:
        stage.loads = counter_.count(plan_.buckets[index]);
        for (const Load& load : stage.loads) add_load(plan_, costs_[load.rank_class], load);
        bucket = {.gather = transfer(stage.loads, &Load::gather, latency, 0)};
        return;
      case Move::kWork:
        return work(stage);
      case Move::kReturn:
        bucket.scatter = transfer(stage.loads, &Load::scatter, latency, bucket.gather.when.end);
        bucket.share = transfer(stage.loads, &Load::share, 0, bucket.scatter.when.end);
        if (plan_.shares_in_scratch) await(stage.loads, &Load::share, bucket.share);
        return;
      case Move::kUpdate:
        await(stage.loads, &Load::scatter, bucket.scatter);
        await(stage.loads, &Load::share, bucket.share);
        if (record_ != nullptr) record_->push_back(std::move(bucket));
        return;
    }
  }

  // Holds back the arithmetic of the ranks that take part in a transfer, until its end.
  void await(const std::vector<Load>& loads, Traffic Load::* leg,
             const ModelledTransfer& transfer) {
    for (const Load& load : loads) {
      double& free = clocks_[load.rank_class].compute;
      if ((load.*leg).bytes() > 0) free = std::max(free, transfer.when.end);
    }
  }

  void work(ModelledStage& stage) {
    ModelledBucket& bucket = stage.bucket;
    if (record_ != nullptr) {
      bucket.flops.resize(clocks_.size());
      for (const Clock& clock : clocks_) bucket.work.push_back({clock.compute, clock.compute});
    }
    for (const Load& load : stage.loads) {
      double& free = clocks_[load.rank_class].compute;
      if (load.gather.received.bytes > 0) free = std::max(free, bucket.gather.when.end);
      if (record_ != nullptr) {
        bucket.work[load.rank_class] = {free, free + load.work_seconds};
        bucket.flops[load.rank_class] = load.flops;
      }
      free += load.work_seconds;
    }
  }

  // One in which no rank takes part stands at `otherwise`.
  ModelledTransfer transfer(const std::vector<Load>& loads, Traffic Load::* leg, double latency,
                            double otherwise) {
    ModelledTransfer result;
    double seconds = 0;
    for (const Load& load : loads) {
      if ((load.*leg).bytes() == 0) continue;
      const Clock& clock = clocks_[load.rank_class];
      result.when.begin = std::max({result.when.begin, clock.compute, clock.link});
      result.bytes = std::max(result.bytes, (load.*leg).bytes());
      seconds = std::max(seconds, (load.*leg).seconds());
    }
    if (result.bytes == 0) return {{otherwise, otherwise}};
    result.when.end = result.when.begin + seconds + latency;
    for (const Load& load : loads) {
      if ((load.*leg).bytes() > 0) clocks_[load.rank_class].link = result.when.end;
    }
    return result;
  }

  const Plan& plan_;
  std::vector<ModelledBucket>* record_;
  LoadCounter counter_;
  std::vector<ModelledStage> stages_;
  std::vector<Clock> clocks_;  // By class.
  std::vector<RankCost> costs_;
};

}  // namespace

void measure_plan(Plan& plan, int32_t longest_ring) {
  size_ring(plan, longest_ring);
  Player player(plan, nullptr);
  plan.costs = player.take_costs();
  plan.modelled_seconds = player.seconds();
}

int64_t measure_workspace(Plan& plan, int32_t longest_ring) {
  size_ring(plan, longest_ring);
  std::vector<RankCost> costs(plan.classes->size());
  LoadCounter counter(plan);
  std::set<uint64_t> seen;
  for (const Bucket& bucket : plan.buckets) {
    Hash key = Hash().add(static_cast<int32_t>(bucket.wire));
    for (const int32_t number : bucket.jobs) {
      const Job& job = plan.jobs[number];
      const Treatment treatment = plan.treatment(job);
      key.add(job.holders->id, job.owner, job.strategy, job.matrix->rows, job.transposed,
              treatment.rows, treatment.columns,
              aside_of(treatment, *job.matrix, bucket.wire).bytes());
    }
    if (!seen.insert(key.value()).second) continue;
    for (const Load& load : counter.count(bucket)) add_load(plan, costs[load.rank_class], load);
  }
  int64_t largest = 0;
  for (const RankCost& cost : costs) largest = std::max(largest, plan.workspace_bytes(cost));
  return largest;
}

std::vector<ModelledBucket> model_buckets(const Plan& plan) {
  std::vector<ModelledBucket> buckets;
  const Player player(plan, &buckets);
  return buckets;
}

}  // namespace muon

// Counts each rank's work, traffic and workspace, without building any rank's schedule.
#include <algorithm>

#include "src/plan/passes.hpp"

namespace muon {
namespace {

struct Traffic {
  int64_t sent = 0;
  int64_t received = 0;
};

// What one bucket takes on one rank, in bytes. src/schedule/stage.cpp lays these regions out.
struct Footprint {
  int64_t whole = 0;   // The matrices that it works on.
  int64_t mine = 0;    // Its own pieces, on their way to and from other workers.
  int64_t theirs = 0;  // Other ranks' pieces of the matrices that it works on.
  int64_t norms = 0;   // For distributed matrices.
  int64_t grams = 0;
  Extent batch;  // The latest run of same-shape matrices.
  int64_t batch_size = 0;
  Traffic gather;
  Traffic scatter;
};

class Meter {
 public:
  Meter(Plan& plan, const Bucket& bucket)
      : plan_(plan), wire_(bucket.wire), footprints_(plan.num_ranks()) {}

  void add(const Job& job) {
    const Crew& crew = *plan_.params[job.param].crew;
    for (const int32_t worker : job.workers()) {
      add_work(job, worker, extent_of(job, crew.shard_of(worker)));
      if (job.site->is_distributed()) continue;
      for (const Holding& holding : job.holdings) add_traffic(job, crew, worker, holding);
    }
  }

  void finish(Bucket& bucket) {
    for (int32_t rank = 0; rank < plan_.num_ranks(); ++rank) {
      const Footprint& footprint = footprints_[rank];
      bucket.gather_bytes =
          std::max({bucket.gather_bytes, footprint.gather.sent, footprint.gather.received});
      bucket.scatter_bytes =
          std::max({bucket.scatter_bytes, footprint.scatter.sent, footprint.scatter.received});
      Share& share = plan_.shares[rank];
      share.stage_bytes = std::max(share.stage_bytes, round_up(footprint.whole, kAlignment) +
                                                          round_up(footprint.mine, kAlignment) +
                                                          round_up(footprint.theirs, kAlignment));
      share.sums_bytes = std::max(share.sums_bytes, round_up(footprint.norms, kAlignment) +
                                                        round_up(footprint.grams, kAlignment));
    }
  }

 private:
  void add_work(const Job& job, int32_t worker, Extent extent) {
    const std::vector<int32_t>& blocks = plan_.params[job.param].blocks;
    Footprint& footprint = footprints_[worker];
    Share& share = plan_.shares[worker];
    ++share.num_matrices;
    share.flops += flops_of(blocks, extent.n, extent.m);
    footprint.whole = checked_add(footprint.whole, matrix_stride(extent.n * extent.m, wire_));

    if (extent.n != footprint.batch.n || extent.m != footprint.batch.m) footprint.batch_size = 0;
    footprint.batch = extent;
    ++footprint.batch_size;
    // Distributed Gram may square the long side.
    if (extent.n > kMaxElements / extent.n) {
      refuse(plan_.description->params[job.param].name, ": its Gram matrix is too large");
    }
    const Lane lane = lane_of(plan_.profile, plan_.description->precision, extent.n, extent.m);
    const int64_t lanes =
        job.site->is_distributed() ? 1 : lanes_for(plan_.profile, lane, footprint.batch_size);
    share.scratch_bytes = std::max(share.scratch_bytes, lanes * lane.bytes());

    if (job.site->is_distributed()) {
      const int64_t gram = extent.n * extent.n * size_of(Dtype::kF32);
      footprint.norms += size_of(Dtype::kF64);
      footprint.grams += gram;
      const Crew& crew = *plan_.params[job.param].crew;
      const int64_t rounds = crew.holders(crew.shard_of(worker)).size() > 1 ? 2 : 1;
      send(worker, worker, rounds * (size_of(Dtype::kF64) + gram * count_of(blocks)));
    }
  }

  void add_traffic(const Job& job, const Crew& crew, int32_t worker, const Holding& holding) {
    const int64_t bytes = holding.elements * size_of(wire_);
    const auto replicas = crew.holders(holding.shard, job.site->slice);
    const int32_t source =
        replicas[replicas.size() == 1 ? 0 : crew.replica_of(worker) % replicas.size()];
    if (source != worker) exchange(&Footprint::gather, source, worker, bytes);

    if (job.owner == kEveryHolder) {
      if (source == worker) return;
      footprints_[source].mine += bytes;
      footprints_[worker].theirs += bytes;
      return;
    }
    if (source != worker || replicas.size() > 1) footprints_[worker].theirs += bytes;
    for (const int32_t holder : replicas) {
      if (holder == worker) continue;
      exchange(&Footprint::scatter, worker, holder, bytes);
      footprints_[holder].mine += bytes;
    }
  }

  void exchange(Traffic Footprint::* leg, int32_t from, int32_t to, int64_t bytes) {
    send(from, to, bytes);
    (footprints_[from].*leg).sent += bytes;
    (footprints_[to].*leg).received += bytes;
  }

  void send(int32_t from, int32_t to, int64_t bytes) {
    plan_.shares[from].bytes_sent = checked_add(plan_.shares[from].bytes_sent, bytes);
    plan_.shares[to].bytes_received = checked_add(plan_.shares[to].bytes_received, bytes);
  }

  Plan& plan_;
  Dtype wire_;
  std::vector<Footprint> footprints_;
};

}  // namespace

void measure_shares(Plan& plan) {
  plan.shares.assign(plan.num_ranks(), {});
  for (Bucket& bucket : plan.buckets) {
    if (bucket.jobs.empty()) continue;
    Meter meter(plan, bucket);
    for (const int32_t job : bucket.jobs) meter.add(plan.jobs[job]);
    meter.finish(bucket);
  }
  const bool travels =
      std::ranges::any_of(plan.shares, [](const Share& share) { return share.bytes_sent > 0; });
  plan.ring_size = travels ? std::min(kLongRing, count_of(plan.buckets)) : 1;
}

}  // namespace muon

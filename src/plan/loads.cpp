#include "src/plan/loads.hpp"

#include <bit>
#include <map>
#include <numeric>
#include <utility>

namespace muon {
namespace {

constexpr int32_t kNoLoad = -1;

void operator+=(Flow& flow, const Flow& more) {
  flow.bytes = checked_add(flow.bytes, more.bytes);
  flow.seconds += more.seconds;
}

// `near` of the bytes stay on the node.
Flow flow_of(int64_t bytes, int64_t near, const Links& links) {
  return {bytes, static_cast<double>(near) / links.intra_node_bandwidth +
                     static_cast<double>(bytes - near) / links.inter_node_bandwidth};
}

// Beside its bytes, a collective of `size` ranks takes a message for each level of a tree.
double collective_latency(const Links& links, size_t size) {
  return links.latency_seconds * static_cast<double>(std::bit_width(size - 1));
}

}  // namespace

ShareRounds share_rounds(const Plan& plan, std::span<const int64_t> lengths, Dtype wire) {
  const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0}, checked_add);
  if (total == 0) return {};
  const int64_t room = std::max(plan.round_bytes / size_of(wire), std::ranges::max(lengths));
  ShareRounds rounds{ceil_div(total, room)};
  for (const int64_t length : lengths) rounds.buffer_elements += rounds.start(1, length);
  return rounds;
}

class LoadCounter::Counter {
 public:
  explicit Counter(const Plan& plan)
      : plan_(plan),
        load_by_class_(plan.classes->size(), kNoLoad),
        by_place_(plan.num_ranks()),
        by_node_(plan.num_ranks()) {}

  std::vector<Load> count(const Bucket& bucket) {
    wire_ = bucket.wire;
    loads_.reserve(batches_.size());  // The last bucket's number is a good guess.
    batches_.clear();
    std::vector<const Job*> owned;
    for (const int32_t number : bucket.jobs) {
      const Job& job = plan_.jobs[number];
      job.for_each_worker([&](int32_t place) { add_work(job, place); });
      if (job.is_distributed()) {
        add_sums(job);
      } else if (job.owner == kEveryHolder) {
        add_duplicated(*job.holders);
      } else if (job.travels()) {
        owned.push_back(&job);
      }
    }

    // Matrices that travel between the same ranks are counted together.
    const auto path = [](const Job* job) { return std::pair(job->holders->id, job->replica()); };
    std::ranges::sort(owned, {}, [&](const Job* job) { return std::pair(path(job), job); });
    for (auto begin = owned.begin(); begin != owned.end();) {
      const auto end = std::ranges::upper_bound(begin, owned.end(), path(*begin), {}, path);
      add_exchanges({begin, end});
      begin = end;
    }
    for (const auto& [id, results] : std::exchange(results_, {})) add_shares(results);

    for (const Load& load : loads_) load_by_class_[load.rank_class] = kNoLoad;
    return std::exchange(loads_, {});
  }

 private:
  // Of the jobs in hand: how many are owned at a place or on a node, and one's elements there.
  struct Presence {
    int64_t owned = 0;
    int64_t elements = 0;
  };

  // A load's latest run of same-shape matrices.
  struct Batch {
    Extent extent;
    int64_t size = 0;
  };

  // The elements that each place of a kind of team has for the other holders of its shard.
  struct Results {
    const TeamKind* kind = nullptr;
    std::vector<int64_t> lengths;
  };

  template <typename Change>
  void at(const TeamKind& kind, int32_t place, const Change& change) {
    for (const int32_t own : plan_.classes->at(kind, place)) {
      if (load_by_class_[own] == kNoLoad) {
        load_by_class_[own] = count_of(loads_);
        loads_.push_back({.rank_class = own});
        batches_.emplace_back();
      }
      change(loads_[load_by_class_[own]]);
    }
  }

  void add_work(const Job& job, int32_t place) {
    const Extent whole = extent_of(job, place);
    const Treatment treatment = plan_.treatment(job);
    const Extent extent = iterated_extent(treatment, whole);
    const int64_t aside = aside_of(treatment, *job.matrix, wire_).bytes();
    // Distributed Gram may square the long side.
    if (extent.n > kMaxElements / extent.n) {
      refuse(plan_.description->params[job.param].name, ": its Gram matrix is too large");
    }
    const Profile& profile = plan_.profile;
    const double flops = flops_of(plan_.params[job.param].products, extent.n, extent.m);
    const Lane lane = lane_of(profile, plan_.description->precision, extent.n, extent.m);
    at(job.kind(), place, [&](Load& load) {
      ++load.num_matrices;
      load.flops += flops;
      load.stage.whole = checked_add(load.stage.whole, matrix_stride(whole.n * whole.m, wire_));
      Batch& batch = batches_[load_by_class_[load.rank_class]];
      batch = {extent, batch.extent == extent ? batch.size + 1 : 1};
      const bool left_out = job.alone && batch.size > 1;
      load.work_seconds += flops / profile.flops + (left_out ? profile.alone_seconds : 0);
      const int64_t lanes =
          job.is_distributed() || plan_.runs_alone(job) ? 1 : lanes_for(profile, lane, batch.size);
      load.scratch_bytes = std::max(load.scratch_bytes, lanes * lane.bytes());
      load.aside_bytes = std::max(load.aside_bytes, checked_mul(aside, batch.size));
    });
  }

  // The norm and each block's Gram matrix are summed over the shards, and given to all replicas.
  void add_sums(const Job& job) {
    const ParamPlan& param = plan_.params[job.param];
    const MatrixHolders& holders = *job.holders;
    const TeamKind& kind = job.kind();
    const int64_t n = extent_of(job, holders.candidates.front()).n;
    const int64_t gram = n * n * size_of(exported_dtype(plan_.description->precision));
    const int64_t norm = size_of(Dtype::kF64);
    const bool one_node = std::ranges::max(kind.node_at) == 0;
    for (size_t index = 0; index < holders.holdings.size(); ++index) {
      int64_t replicas = 0;
      for (const TeamKind* each : param.teams->kinds_holding(holders.holdings[index].shard)) {
        replicas += int64_t{each->num_teams()} *
                    count_of(each->holders.places_of(holders.holdings[index].shard));
      }
      const auto moved = [&](int64_t bytes) {
        return all_reduce_bytes(bytes, count_of(holders.holdings)) + ring_bytes(bytes, replicas);
      };
      const int64_t bytes = moved(norm) + moved(gram) * param.products.grams;
      for (const int32_t place : holders.places[index]) {
        at(kind, place, [&](Load& load) {
          load.norms_bytes += norm;
          load.grams_bytes = checked_add(load.grams_bytes, gram);
          load.summed_bytes = checked_add(load.summed_bytes, bytes);
          load.work_seconds += flow_of(bytes, one_node ? bytes : 0, kind.within_replica).seconds;
        });
      }
    }
  }

  // The first holder of each piece sends it to the holders of all the others.
  void add_duplicated(const MatrixHolders& holders) {
    const TeamKind& kind = *holders.kind;
    const bool one_node = std::ranges::max(kind.node_at) == 0;
    const auto flow = [&](int64_t elements) {
      const int64_t bytes = elements * size_of(wire_);
      return flow_of(bytes, one_node ? bytes : 0, kind.within_replica);
    };
    for (size_t index = 0; index < holders.holdings.size(); ++index) {
      const int64_t own = holders.holdings[index].elements;
      const auto places = holders.places[index];
      const Flow sent = flow(own * (holders.num_places - count_of(places)));
      const Flow received = flow(holders.elements - own);
      at(kind, places.front(), [&](Load& load) {
        load.gather.sent += sent;
        load.stage.mine += sent.bytes;
      });
      for (const int32_t place : places) {
        at(kind, place, [&](Load& load) {
          load.gather.received += received;
          load.stage.theirs += received.bytes;
        });
      }
    }
  }

  // For jobs with the same holders and replica: the pieces go to the owners, and come back.
  void add_exchanges(std::span<const Job* const> jobs) {
    const MatrixHolders& holders = *jobs.front()->holders;
    const TeamKind& kind = *holders.kind;
    const int32_t replica = jobs.front()->replica();
    const int64_t element = size_of(wire_);
    for (const Job* job : jobs) {
      ++by_place_[job->owner].owned;
      ++by_node_[kind.node_at[job->owner]].owned;
    }

    for (size_t index = 0; index < holders.holdings.size(); ++index) {
      const int64_t elements = holders.holdings[index].elements;
      const int32_t place = holders.places[index][replica];
      Presence& own = by_place_[place];
      Presence& node = by_node_[kind.node_at[place]];
      own.elements = elements;
      node.elements += elements;
      const int64_t all = checked_mul(elements, count_of(jobs));
      const Flow flow = flow_of((all - elements * own.owned) * element,
                                elements * (node.owned - own.owned) * element, kind.within_replica);
      const bool shared = holders.places[index].size() > 1;
      if (shared) results_of(kind).lengths[place] += all;
      at(kind, place, [&](Load& load) {
        load.gather.sent += flow;
        load.scatter.received += flow;
        load.stage.mine = checked_add(load.stage.mine, shared ? all * element : flow.bytes);
      });
    }

    for (const Job* job : jobs) {
      const int64_t own = by_place_[job->owner].elements;
      const int64_t near = by_node_[kind.node_at[job->owner]].elements - own;
      const Flow flow =
          flow_of((holders.elements - own) * element, near * element, kind.within_replica);
      at(kind, job->owner, [&](Load& load) {
        load.gather.received += flow;
        load.scatter.sent += flow;
        load.stage.theirs += flow.bytes;
      });
    }

    const auto forget = [&](int32_t place) {
      by_place_[place] = by_node_[kind.node_at[place]] = {};
    };
    for (const Job* job : jobs) forget(job->owner);
    for (const auto places : holders.places) forget(places[replica]);
  }

  Results& results_of(const TeamKind& kind) {
    Results& results = results_[kind.id];
    if (results.kind == nullptr) results = {&kind, std::vector<int64_t>(kind.size())};
    return results;
  }

  void add_shares(const Results& results) {
    const TeamKind& kind = *results.kind;
    const int64_t element = size_of(wire_);
    std::vector<int64_t> lengths;
    for (const int32_t shard : kind.holders.shards()) {
      const auto places = kind.holders.places_of(shard);
      lengths.clear();
      for (const int32_t place : places) lengths.push_back(results.lengths[place]);
      const ShareRounds rounds = share_rounds(plan_, lengths, wire_);
      if (rounds.count == 0) continue;
      const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
      const double latency = static_cast<double>(rounds.count) *
                             collective_latency(kind.within_replica, places.size());
      const auto all_but = [&](size_t index) {
        const int64_t bytes = (total - lengths[index % places.size()]) * element;
        return Flow{bytes, static_cast<double>(bytes) / kind.share_bandwidth + latency};
      };
      for (size_t index = 0; index < places.size(); ++index) {
        at(kind, places[index], [&](Load& load) {
          load.share.sent += all_but(index + 1);
          load.share.received += all_but(index);
          load.share_bytes = std::max(load.share_bytes, rounds.buffer_elements * element);
        });
      }
    }
  }

  const Plan& plan_;
  Dtype wire_ = Dtype::kF32;
  std::vector<Load> loads_;
  std::vector<Batch> batches_;  // For each load.
  std::vector<int32_t> load_by_class_;
  std::vector<Presence> by_place_;
  std::vector<Presence> by_node_;
  std::map<int32_t, Results> results_;  // By the kind's id.
};

LoadCounter::LoadCounter(const Plan& plan) : counter_(std::make_unique<Counter>(plan)) {}

LoadCounter::~LoadCounter() = default;

std::vector<Load> LoadCounter::count(const Bucket& bucket) { return counter_->count(bucket); }

}  // namespace muon

// Chooses who orthogonalises each matrix.
#include <algorithm>
#include <map>
#include <utility>

#include "src/plan/passes.hpp"

namespace muon {
namespace {

constexpr int32_t kUndecided = -2;

int32_t fixed_owner(const ParamPlan& planned, const Site& site) {
  if (site.holders.size() == 1) return site.holders.front();
  if (site.is_distributed() || planned.strategy == MUON_STRATEGY_DUPLICATED) return kEveryHolder;
  return planned.owner < 0 ? kUndecided : planned.bucket_mesh->ranks(site.slice)[planned.owner];
}

void make_jobs(Plan& plan) {
  for (int32_t index = 0; index < count_of(plan.params); ++index) {
    ParamPlan& planned = plan.params[index];
    planned.first_job = count_of(plan.jobs);
    for (const Site& site : *planned.sites) {
      const Matrix& matrix = planned.layout->matrices[site.matrix];
      const auto [n, m] = std::minmax(matrix.rows, matrix.columns);
      plan.jobs.push_back({.param = index,
                           .owner = fixed_owner(planned, site),
                           .site = &site,
                           .matrix = &matrix,
                           .holdings = planned.layout->holdings[site.matrix],
                           .flops = flops_of(planned.blocks, n, m)});
    }
  }
}

class Balancer {
 public:
  explicit Balancer(const Plan& plan)
      : plan_(plan), totals_(plan.num_ranks()), by_config_(plan.description->buckets.size()) {}

  int32_t choose(const Job& job) {
    const std::vector<int32_t>& holders = job.site->holders;
    const BucketConfig* config = config_of(job);
    const int32_t policy =
        config != nullptr ? config->owner_policy : plan_.description->owner_policy;
    if (policy == MUON_OWNERS_ROUND_ROBIN) {
      const Slices& slices = plan_.params[job.param].crew->slices();
      return holders[turns_[{slices.fingerprint(), job.site->slice}]++ % holders.size()];
    }
    // Automatic buckets are cut from this same order, so balancing the totals balances them too.
    if (const std::vector<double>* within = loads_in_bucket(job)) {
      return *std::ranges::min_element(
          holders, {}, [&](int32_t rank) { return std::pair((*within)[rank], totals_[rank]); });
    }
    return *std::ranges::min_element(holders, {}, [&](int32_t rank) { return totals_[rank]; });
  }

  void charge(const Job& job) {
    std::vector<double>* within = loads_in_bucket(job);
    const double flops = job.flops / (job.site->is_distributed() ? count_of(job.holdings) : 1);
    for (const int32_t rank : job.workers()) {
      totals_[rank] += flops;
      if (within != nullptr) (*within)[rank] += flops;
    }
  }

 private:
  [[nodiscard]] const BucketConfig* config_of(const Job& job) const {
    const int32_t config = plan_.params[job.param].config;
    return config < 0 ? nullptr : &plan_.description->buckets[config];
  }

  // Null unless the caller has fixed what the job's bucket holds.
  std::vector<double>* loads_in_bucket(const Job& job) {
    const BucketConfig* config = config_of(job);
    if (config == nullptr || config->max_bytes > 0) return nullptr;
    std::vector<double>& loads = by_config_[plan_.params[job.param].config];
    loads.resize(totals_.size());
    return &loads;
  }

  const Plan& plan_;
  std::vector<double> totals_;
  std::vector<std::vector<double>> by_config_;
  std::map<std::pair<uint64_t, int32_t>, size_t> turns_;
};

}  // namespace

void assign_owners(Plan& plan) {
  make_jobs(plan);
  Balancer balancer(plan);
  std::vector<Job*> open;
  for (Job& job : plan.jobs) {
    if (job.owner == kUndecided) {
      open.push_back(&job);
    } else {
      balancer.charge(job);
    }
  }
  std::ranges::sort(open, {}, [](const Job* job) { return std::pair(-job->flops, job); });
  for (Job* job : open) {
    job->owner = balancer.choose(*job);
    balancer.charge(*job);
  }
}

}  // namespace muon

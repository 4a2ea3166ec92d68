// Groups parameters into buckets, once their matrices have owners.
#include <algorithm>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

#include "src/plan/passes.hpp"

namespace muon {
namespace {

std::span<const Job> jobs_of(const Plan& plan, int32_t param) {
  return std::span(plan.jobs).subspan(plan.params[param].first_job,
                                      plan.params[param].sites->size());
}

bool is_distributed(const Plan& plan, int32_t param) {
  return std::ranges::any_of(*plan.params[param].sites, &Site::is_distributed);
}

// A distributed matrix returns to the workspace between blocks, which must not round it.
Dtype wire_of(const Plan& plan, int32_t param) {
  const bool wide = plan.description->precision == Dtype::kF32 || is_distributed(plan, param);
  return wide ? Dtype::kF32 : Dtype::kBf16;
}

// The size of a bucket that is being filled.
class Filling {
 public:
  explicit Filling(const Plan& plan) : plan_(plan), owned_(plan.num_ranks()) {}

  // Adds a parameter, and returns whether the bucket then stays within `target`. Filling ranks that
  // were idle is always allowed, so that a bucket of large matrices has one for each rank.
  bool add(int32_t param, int64_t target) {
    const ParamPlan& planned = plan_.params[param];
    const int64_t element = size_of(wire_of(plan_, param));
    const int64_t peak_before = peak_;
    for (const Job& job : jobs_of(plan_, param)) {
      for (const int32_t rank : job.workers()) {
        const auto [n, m] = extent_of(job, planned.crew->shard_of(rank));
        owned_[rank] = checked_add(owned_[rank], n * m * element);
        peak_ = std::max(peak_, owned_[rank]);
      }
    }
    held_ += whole_box(plan_.description->params[param].shape).elements() * element /
             count_of(planned.layout->sharding.shards);
    const bool fills_idle_ranks = peak_ == peak_before && !planned.sites->empty();
    return target > 0 && (fills_idle_ranks || std::max(peak_, held_) <= target);
  }

  void clear() {
    std::ranges::fill(owned_, 0);
    peak_ = held_ = 0;
  }

 private:
  const Plan& plan_;
  std::vector<int64_t> owned_;
  int64_t peak_ = 0;
  int64_t held_ = 0;  // What a rank holds of it, on average.
};

// The parameters that could share a bucket, each list in the order that owners were chosen in.
std::vector<std::vector<int32_t>> families_of(const Plan& plan) {
  std::vector<std::pair<double, int32_t>> order;
  for (int32_t param = 0; param < count_of(plan.params); ++param) {
    double costliest = 0;
    for (const Job& job : jobs_of(plan, param)) costliest = std::max(costliest, job.flops);
    order.emplace_back(-costliest, param);
  }
  std::ranges::sort(order);

  std::map<std::tuple<int32_t, uint64_t, bool, Dtype>, size_t> numbers;
  std::vector<std::vector<int32_t>> families;
  for (const auto& [cost, param] : order) {
    const ParamPlan& planned = plan.params[param];
    const bool apart = planned.config < 0 && !plan.description->algorithm_of(param).has_matrices;
    const auto [entry, added] = numbers.try_emplace(
        {planned.config, planned.bucket_mesh->fingerprint(), apart, wire_of(plan, param)},
        families.size());
    if (added) families.emplace_back();
    families[entry->second].push_back(param);
  }
  return families;
}

void split_family(Plan& plan, const std::vector<int32_t>& family, int32_t halvings) {
  const Description& description = *plan.description;
  const int32_t config = plan.params[family.front()].config;
  const int64_t asked =
      config < 0 ? description.bucket_bytes : description.buckets[config].max_bytes;
  const int64_t target = asked == 0 ? std::numeric_limits<int64_t>::max() : asked >> halvings;

  Filling filling(plan);
  for (const int32_t param : family) {
    if (param == family.front() || !filling.add(param, target)) {
      plan.buckets.push_back({.wire = wire_of(plan, param)});
      filling.clear();
      filling.add(param, target);
    }
    plan.buckets.back().params.push_back(param);
  }
}

// Described buckets run as listed. The rest run in the order that a backward pass completes them.
void order_buckets(Plan& plan) {
  for (Bucket& bucket : plan.buckets) std::ranges::sort(bucket.params);
  std::ranges::sort(plan.buckets, {}, [&](const Bucket& bucket) {
    const int32_t config = plan.params[bucket.params.front()].config;
    return std::pair(config < 0 ? MUON_MAX_PARAMS : config, -bucket.params.front());
  });
}

void name_buckets(Plan& plan) {
  const auto config_of = [&](const Bucket& bucket) {
    return plan.params[bucket.params.front()].config;
  };
  std::map<int32_t, int32_t> totals;
  std::map<int32_t, int32_t> named;
  for (const Bucket& bucket : plan.buckets) ++totals[config_of(bucket)];
  for (Bucket& bucket : plan.buckets) {
    const int32_t config = config_of(bucket);
    bucket.name = config < 0 ? "auto" : plan.description->buckets[config].name;
    if (config < 0 || totals[config] > 1) bucket.name += concat(".", named[config]++);
  }
}

}  // namespace

void form_buckets(Plan& plan, int32_t halvings) {
  plan.buckets.clear();
  for (const auto& family : families_of(plan)) split_family(plan, family, halvings);
  order_buckets(plan);
  name_buckets(plan);

  int32_t slot = 0;
  int32_t logit = 0;
  for (int32_t index = 0; index < count_of(plan.buckets); ++index) {
    Bucket& bucket = plan.buckets[index];
    bucket.first_slot = slot;
    for (const int32_t param : bucket.params) {
      ParamPlan& planned = plan.params[param];
      planned.bucket = index;
      planned.slot = slot++;
      planned.first_logit = logit;
      logit += planned.layout->heads.num_logits;
      for (int32_t site = 0; site < count_of(*planned.sites); ++site) {
        bucket.jobs.push_back(planned.first_job + site);
      }
    }
    std::ranges::sort(bucket.jobs, {}, [&](int32_t number) {
      const Job& job = plan.jobs[number];
      return std::tuple(job.site->is_distributed(), -job.matrix->rows, -job.matrix->columns,
                        number);
    });
  }
}

}  // namespace muon

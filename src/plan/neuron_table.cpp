#include "src/plan/neuron_table.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "kernels/common/adaptive.hpp"
#include "src/plan/links.hpp"
#include "src/plan/loads.hpp"

namespace muon {
namespace {

// Parameters whose neurons lie on the same ranks.
struct NeuronFamily {
  const ParamPlan* first = nullptr;
  std::vector<int32_t> params;
};

// In the order of their first parameters.
std::vector<NeuronFamily> neuron_families(const Plan& plan) {
  std::map<std::pair<const Layout*, const Slices*>, size_t> numbers;
  std::vector<NeuronFamily> families;
  for (int32_t index = 0; index < count_of(plan.params); ++index) {
    const ParamPlan& param = plan.params[index];
    if (!param.layout->neurons) continue;
    const auto [entry, added] =
        numbers.try_emplace({param.layout.get(), param.mesh.get()}, families.size());
    if (added) families.push_back({&param});
    families[entry->second].params.push_back(index);
  }
  return families;
}

// Without those that hold none.
std::vector<std::vector<int32_t>> ranks_by_shard(const ParamPlan& param) {
  const Sharding& sharding = param.sharding_of(kNeuronVariance);
  std::vector<std::vector<int32_t>> all(sharding.shards.size());
  for (int32_t rank = 0; rank < param.mesh->num_ranks(); ++rank) {
    const int32_t shard = sharding.shard_at[param.mesh->position_of(rank)];
    if (sharding.shards[shard].elements > 0) all[shard].push_back(rank);
  }
  std::erase_if(all, [](const std::vector<int32_t>& ranks) { return ranks.empty(); });
  return all;
}

}  // namespace

NeuronTable neuron_table_of(const Plan& plan, int32_t rank) {
  NeuronTable table{.starts = std::vector<int64_t>(plan.params.size())};
  for (const NeuronFamily& family : neuron_families(plan)) {
    if (family.first->shard_of(kNeuronVariance, rank).elements == 0) continue;
    std::vector<int32_t> ranks = family.first->replicas_of(kNeuronVariance, rank);
    auto section = std::ranges::find(table.sections, ranks, &NeuronTable::Section::ranks);
    if (section == table.sections.end())
      section = table.sections.insert(section, {std::move(ranks)});
    section->params.insert(section->params.end(), family.params.begin(), family.params.end());
  }
  int64_t next = 0;
  for (NeuronTable::Section& section : table.sections) {
    section.begin = next;
    for (const int32_t index : section.params) {
      table.starts[index] = next;
      next += plan.params[index].shard_of(kNeuronVariance, rank).elements;
    }
    section.end = next;
  }
  return table;
}

std::vector<std::vector<int32_t>> neuron_holders(const Plan& plan) {
  std::vector<std::vector<int32_t>> all;
  for (const NeuronFamily& family : neuron_families(plan)) {
    for (std::vector<int32_t>& ranks : ranks_by_shard(*family.first))
      all.push_back(std::move(ranks));
  }
  return all;
}

void count_rule_traffic(Plan& plan) {
  int64_t everyone = 0;
  for (const ParamPlan& param : plan.params) {
    everyone += all_reduce_bytes(param.num_sums() * int64_t{sizeof(ExactSum)}, plan.num_ranks());
  }
  plan.rule_bytes.assign(plan.num_ranks(), everyone);
  for (const NeuronFamily& family : neuron_families(plan)) {
    for (const std::vector<int32_t>& ranks : ranks_by_shard(*family.first)) {
      const int64_t own = family.first->shard_of(kNeuronVariance, ranks.front()).elements;
      const int64_t bytes = all_reduce_bytes(own * int64_t{sizeof(float)}, count_of(ranks));
      for (const int32_t rank : ranks) plan.rule_bytes[rank] += bytes * count_of(family.params);
    }
  }
  plan.modelled_seconds += static_cast<double>(std::ranges::max(plan.rule_bytes)) /
                           overall_bandwidth(plan.description->machine);
}

}  // namespace muon

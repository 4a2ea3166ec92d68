#include "src/plan/sites.hpp"

#include <algorithm>
#include <utility>

namespace muon {
namespace {

std::vector<Holding> holdings_of(const Matrix& matrix, const Sharding& sharding) {
  std::vector<Holding> holdings;
  for (int32_t shard = 0; shard < count_of(sharding.shards); ++shard) {
    const int64_t elements = shared_elements(matrix, sharding.shards[shard]);
    if (elements > 0) holdings.push_back({shard, elements});
  }
  return holdings;
}

Matrix rectangular_block(const Matrix& matrix, const Shard& shard, const char* strategy) {
  std::optional<Matrix> block = block_of(matrix, shard);
  if (!block) refuse(strategy, " needs shards of whole rows or columns, but one ends in mid-row");
  return *std::move(block);
}

// The Gram matrix is over the side that no shard cuts. Returns whether that is the columns.
bool distributed_over_columns(const Layout& layout, int32_t index) {
  const Matrix& matrix = layout.matrices[index];
  bool whole_rows = true;
  bool whole_columns = true;
  for (const Holding& holding : layout.holdings[index]) {
    const Matrix block =
        rectangular_block(matrix, layout.sharding.shards[holding.shard], "distributed Gram");
    whole_rows = whole_rows && block.rows == matrix.rows;
    whole_columns = whole_columns && block.columns == matrix.columns;
  }
  if (!whole_rows && !whole_columns) {
    refuse("distributed Gram needs one side of the matrix unsharded, but both are cut");
  }
  return whole_columns;
}

// One site for each slice that holds some of the matrix, with only its holders filled in.
std::vector<Site> slices_holding(const std::vector<Holding>& holdings, const Crew& crew) {
  const Slices& slices = crew.slices();
  std::vector<Site> sites;
  size_t covered = 0;
  size_t total = 0;
  for (const Holding& holding : holdings) total += crew.holders(holding.shard).size();
  for (const int32_t rank : crew.holders(holdings.front().shard)) {
    if (crew.replica_of(rank) != 0) continue;
    Site& site = sites.emplace_back(Site{.slice = slices.slice_of(rank)});
    bool whole = true;
    for (const Holding& holding : holdings) {
      const auto holders = crew.holders(holding.shard, site.slice);
      whole = whole && !holders.empty();
      site.holders.insert(site.holders.end(), holders.begin(), holders.end());
    }
    std::ranges::sort(site.holders, {}, [&](int32_t holder) { return slices.position_of(holder); });
    if (whole) covered += site.holders.size();
  }
  if (covered != total) {
    refuse("the bucket's mesh (", describe(slices.axes()), ") does not cover its shards; ",
           "include every axis that cuts its matrices");
  }
  return sites;
}

muon_strategy strategy_of(const Site& site, size_t num_shards, size_t num_sites,
                          muon_strategy requested) {
  if (requested == MUON_STRATEGY_BLOCKWISE) return requested;
  if (requested == MUON_STRATEGY_DISTRIBUTED_GRAM && num_shards > 1) return requested;
  if (num_sites > 1) return MUON_STRATEGY_DUPLICATED;
  if (site.holders.size() == 1) return MUON_STRATEGY_LOCAL;
  if (requested == MUON_STRATEGY_DUPLICATED) return requested;
  return site.holders.size() > num_shards ? MUON_STRATEGY_OWNER_ACROSS_REPLICAS
                                          : MUON_STRATEGY_OWNER;
}

void check_even_replicas(const Site& site, const std::vector<Holding>& holdings, const Crew& crew) {
  for (const Holding& holding : holdings) {
    if (crew.holders(holding.shard, site.slice).size() * holdings.size() != site.holders.size()) {
      refuse("distributed Gram needs the same number of replicas of every shard");
    }
  }
}

}  // namespace

Layout lower_param(const Param& param, bool has_matrices, bool blockwise) {
  Layout layout;
  layout.sharding = param.boxes.empty()
                        ? lower_placements(param.shape, param.grid->axes(), param.placements)
                        : lower_boxes(param.shape, param.grid->size(), param.boxes);
  if (param.attention) layout.heads = lower_attention(param.shape, param.view, *param.attention);
  if (!has_matrices) return layout;

  for (Matrix& matrix : lower_view(param.shape, param.view)) {
    std::vector<Holding> holdings = holdings_of(matrix, layout.sharding);
    if (!blockwise) {
      layout.matrices.push_back(std::move(matrix));
      layout.holdings.push_back(std::move(holdings));
      continue;
    }
    for (const Holding& holding : holdings) {
      const Shard& shard = layout.sharding.shards[holding.shard];
      layout.matrices.push_back(rectangular_block(matrix, shard, "the blockwise strategy"));
      layout.holdings.push_back({holding});
    }
  }
  return layout;
}

std::vector<Site> find_sites(const Layout& layout, const Crew& crew, muon_strategy requested) {
  std::vector<Site> all;
  for (int32_t index = 0; index < count_of(layout.matrices); ++index) {
    const std::vector<Holding>& holdings = layout.holdings[index];
    std::vector<Site> sites = slices_holding(holdings, crew);
    for (Site& site : sites) {
      site.matrix = index;
      site.strategy = strategy_of(site, holdings.size(), sites.size(), requested);
      site.transposed = layout.matrices[index].rows > layout.matrices[index].columns;
      if (site.is_distributed()) {
        site.transposed = distributed_over_columns(layout, index);
        check_even_replicas(site, holdings, crew);
      }
      all.push_back(std::move(site));
    }
  }
  return all;
}

}  // namespace muon

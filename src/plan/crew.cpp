#include "src/plan/crew.hpp"

#include <algorithm>
#include <utility>

namespace muon {

std::vector<int32_t> shards_by_rank(const Sharding& sharding, const Slices& mesh) {
  std::vector<int32_t> shards(mesh.num_ranks());
  for (int32_t rank = 0; rank < mesh.num_ranks(); ++rank) {
    shards[rank] = sharding.shard_at[mesh.position_of(rank)];
  }
  return shards;
}

Crew::Crew(std::vector<int32_t> shard_by_rank, std::shared_ptr<const Slices> slices)
    : shard_by_rank_(std::move(shard_by_rank)),
      slices_(std::move(slices)),
      replica_by_rank_(shard_by_rank_.size()),
      holders_(std::ranges::max(shard_by_rank_) + 1) {
  for (int32_t slice = 0; slice < slices_->num_ranks() / slices_->size(); ++slice) {
    for (const int32_t rank : slices_->ranks(slice)) {
      std::vector<int32_t>& holders = holders_[shard_of(rank)];
      if (!holders.empty() && slices_->slice_of(holders.back()) == slice) {
        replica_by_rank_[rank] = replica_of(holders.back()) + 1;
      }
      holders.push_back(rank);
    }
  }
}

std::span<const int32_t> Crew::holders(int32_t shard) const { return holders_[shard]; }

std::span<const int32_t> Crew::holders(int32_t shard, int32_t slice) const {
  // Planning asks this for every piece of every matrix, and most meshes are one slice.
  if (slices_->size() == slices_->num_ranks()) return holders_[shard];
  const auto found = std::ranges::equal_range(
      holders_[shard], slice, {}, [&](int32_t rank) { return slices_->slice_of(rank); });
  return {found.begin(), found.end()};
}

int32_t Crew::source(int32_t rank, int32_t shard) const {
  const auto candidates = holders(shard, slices_->slice_of(rank));
  return candidates[replica_of(rank) % candidates.size()];
}

}  // namespace muon

// Who holds which shard, within the slices of a mesh that work together.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "src/layout/grid.hpp"
#include "src/layout/placement.hpp"

namespace muon {

// For each of the optimizer's ranks, the shard that it holds. `mesh` is the parameter's own.
std::vector<int32_t> shards_by_rank(const Sharding& sharding, const Slices& mesh);

class Crew {
 public:
  Crew(std::vector<int32_t> shard_by_rank, std::shared_ptr<const Slices> slices);

  [[nodiscard]] const Slices& slices() const { return *slices_; }
  [[nodiscard]] int32_t shard_of(int32_t rank) const { return shard_by_rank_[rank]; }
  // The ranks that hold a shard, by slice and then by position.
  [[nodiscard]] std::span<const int32_t> holders(int32_t shard) const;
  [[nodiscard]] std::span<const int32_t> holders(int32_t shard, int32_t slice) const;
  // Which of its slice's holders of its own shard a rank is.
  [[nodiscard]] int32_t replica_of(int32_t rank) const { return replica_by_rank_[rank]; }
  // The rank from which `rank` gets a shard: the one in the same replica, so itself if it holds it.
  [[nodiscard]] int32_t source(int32_t rank, int32_t shard) const;

 private:
  std::vector<int32_t> shard_by_rank_;
  std::shared_ptr<const Slices> slices_;
  std::vector<int32_t> replica_by_rank_;
  std::vector<std::vector<int32_t>> holders_;
};

}  // namespace muon

// The CPU device, made to run a schedule's operations in seeded random legal orders.
#pragma once

#include <cstdint>

#include "tests/support/backend.hpp"

namespace muon::test {

// Ranks on threads, whose queues hold a run back until it is finished. They then run one operation
// at a time, from either stream as far as the events allow, and fill the scratch with NaN before
// each Newton-Schulz.
class ShuffledBackend : public Backend {
 public:
  // With `ignores_waits` the orders are not legal, which shows what the waits are worth.
  explicit ShuffledBackend(uint64_t seed, bool ignores_waits = false)
      : seed_(seed), ignores_waits_(ignores_waits) {}

  void run(muon_mesh_desc desc, int num_ranks, const RankBody& body) override;

 private:
  uint64_t seed_;
  bool ignores_waits_;
};

}  // namespace muon::test

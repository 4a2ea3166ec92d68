// Saves and loads a scenario's optimizer through the C ABI.
#pragma once

#include <functional>
#include <string>

#include "tests/support/harness.hpp"

namespace muon::test {

// A step's tensors hold the weights and the caller's state. The result borrows `path`.
inline muon_checkpoint_desc describe_checkpoint(Rank& rank, const std::string& path,
                                                int32_t flags = MUON_CHECKPOINT_WEIGHTS) {
  muon_checkpoint_desc desc = initial(muon_checkpoint_desc_init);
  desc.path = path.c_str();
  desc.flags = flags;
  desc.tensors = rank.tensors.data();
  desc.num_tensors = static_cast<int32_t>(rank.tensors.size());
  return desc;
}

inline muon_status save(Rank& rank, const muon_checkpoint_desc& desc) {
  return muon_optimizer_save(rank.optimizer.get(), &desc);
}

inline muon_status load(Rank& rank, const muon_checkpoint_desc& desc) {
  return muon_optimizer_load(rank.optimizer.get(), &desc);
}

// Calls `body` on each rank with a new optimizer and its first step prepared.
inline void on_ranks(const Scenario& scenario, const std::function<void(Rank&)>& body) {
  Backend backend;
  for_each_rank(scenario, backend, [&](Rank& rank) {
    check(rank.create());
    rank.prepare(0);
    body(rank);
  });
}

}  // namespace muon::test

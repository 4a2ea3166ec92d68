// Runs a scenario on every rank of a back end, and gathers the global tensors.
#pragma once

#include <functional>
#include <vector>

#include "tests/support/backend.hpp"
#include "tests/support/rank.hpp"
#include "tests/support/reference.hpp"
#include "tests/support/scenario.hpp"

namespace muon::test {

// Calls `body` with each rank, whose optimizer is not created yet.
void for_each_rank(const Scenario& scenario, Backend& backend,
                   const std::function<void(Rank& rank)>& body);

// Joins each rank's Rank::snapshot(). Throws if replicas differ in any bit.
std::vector<ParamState> gather(const Scenario& scenario, const std::vector<Record>& snapshots);

// Takes the scenario's steps. Throws if a call fails, if replicas or the ranks' statistics differ,
// or if a gradient, padding or anything beside a buffer was written.
Results run(const Scenario& scenario, Backend& backend);

// The same on CPU threads.
Results run(const Scenario& scenario);

}  // namespace muon::test

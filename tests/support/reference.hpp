// The whole optimizer in fp64, unsharded, written from the formulas alone.
#pragma once

#include <cstdint>
#include <vector>

#include "tests/support/newton_schulz.hpp"
#include "tests/support/scenario.hpp"

namespace muon::test {

// A parameter's global tensors. Those that it does not have are empty.
struct ParamState {
  Values weight;
  Values momentum;
  Values variance;
  Values master;
  int64_t count = 0;
};

struct StepReport {
  bool skipped = false;
  double grad_norm = 0;
  std::vector<int32_t> outcomes;
};

// One rank's last step, as the statistics give it and as the plan does.
struct RankReport {
  int64_t bytes_sent = 0;
  int64_t bytes_received = 0;
  int64_t num_exchanges = 0;
  int64_t planned_sent = 0;
  int64_t planned_received = 0;
  int64_t num_matrices = 0;
  int64_t workspace_bytes = 0;
  std::vector<muon_strategy> strategies;  // For each matrix.
  std::vector<int32_t> owner_ranks;       // Likewise.
};

struct Results {
  std::vector<ParamState> params;
  std::vector<StepReport> steps;
  std::vector<RankReport> ranks;  // Empty for the reference.
};

// What was asked for the parameter: its own strategy, or else its bucket's.
muon_strategy requested_strategy(const Scenario& scenario, int param);

// Tensors of 16-bit types are rounded when they are stored; fp32 ones are kept in fp64.
Results run_reference(const Scenario& scenario, Arithmetic arithmetic = Arithmetic::kFp64);

}  // namespace muon::test

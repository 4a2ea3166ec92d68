// Holds muon_bucket_unshard() and muon_bucket_reduce() to element-by-element sums.
#pragma once

#include <string>

#include "tests/support/backend.hpp"
#include "tests/support/scenario.hpp"

namespace muon::test {

struct CollectiveOptions {
  Names axes;  // The data-parallel axes of the scenario's mesh. None: each parameter's whole mesh.
  muon_dtype wire = MUON_DTYPE_F32;
  int32_t reduction = MUON_REDUCE_MEAN;
};

// Unshards and reduces every bucket twice, with all buckets in flight at once. Returns what is
// wrong, or nothing.
std::string verify_collectives(const Scenario& scenario, Backend& backend,
                               const CollectiveOptions& options);

}  // namespace muon::test

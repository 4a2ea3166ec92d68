// The passes of make_plan(), in order.
#pragma once

#include <cstdint>

#include "src/plan/plan.hpp"

namespace muon {

// Matches each parameter to its bucket config, and lowers it to a layout, a crew and sites.
void resolve_params(Plan& plan);

// Makes the jobs, and chooses their owners.
void assign_owners(Plan& plan);

// Forms the buckets and numbers the slots. Size targets are divided by 2^`halvings`; a bucket whose
// target that leaves at zero takes one parameter.
void form_buckets(Plan& plan, int32_t halvings);

// Counts each rank's work, traffic and memory.
void measure_shares(Plan& plan);

}  // namespace muon

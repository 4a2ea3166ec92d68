// The schedule of an optimizer step on one rank.
#pragma once

#include <cstdint>
#include <vector>

#include "src/schedule/stage.hpp"

namespace muon {

// What shapes a step's schedule, beside the plan. Pointers, types and the other hyperparameters
// reach the kernels through the bindings. Strides change only routes, never the list of operations.
struct StepShape {
  std::vector<TensorStrides> strides;  // For each parameter.
  std::vector<Iteration> iterations;   // For each group.
  bool early = false;                  // Buckets are uploaded and guarded one by one.
};

// Dense tensors, and the iterations as described.
StepShape default_step_shape(const Plan& plan, int32_t rank);

// The host's arguments are a Binding for each slot, and the result is an Outcome for each.
Schedule make_step_schedule(const Plan& plan, int32_t rank, const StepShape& shape);

}  // namespace muon

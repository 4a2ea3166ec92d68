// The schedule that only orthogonalises a batch of the caller's matrices.
#pragma once

#include "src/layout/box.hpp"
#include "src/plan/iteration.hpp"
#include "src/plan/profile.hpp"
#include "src/schedule/schedule.hpp"

namespace muon {

struct BatchShape {
  Shape shape;  // Batch dimensions, rows, columns; not empty.
  Index input_strides{};
  Index output_strides{};
  Iteration iteration;
  Dtype precision = Dtype::kF32;

  bool operator==(const BatchShape&) const = default;
};

// The host's arguments are a TensorRef for the input and one for the output.
Schedule make_batch_schedule(const Profile& profile, const BatchShape& batch);

}  // namespace muon

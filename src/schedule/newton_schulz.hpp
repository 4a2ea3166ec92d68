// Newton-Schulz, written once for every device as a sequence of products.
#pragma once

#include <vector>

#include "kernels/common/program.hpp"
#include "src/plan/iteration.hpp"

namespace muon {

using Program = std::vector<Instruction>;

// For a whole matrix. A square one gains nothing from the Gram form, and takes the standard one.
Program newton_schulz(const Iteration& iteration, Dtype precision, bool square);

// For one rank's block of a matrix. The first program sums squares, and the second normalises by
// their total. The others start from the total of the Gram matrices that the one before exported.
std::vector<Program> distributed_newton_schulz(const Iteration& iteration, Dtype precision);

}  // namespace muon

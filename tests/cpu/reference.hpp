// The instruction set of kernels/common/program.hpp, in fp64 on dense matrices.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/common/program.hpp"

namespace muon::testing {

using Values = std::vector<double>;

// Uniform in [-1, 1), and exact in `dtype`.
Values random_values(int64_t count, uint32_t seed, Dtype dtype = Dtype::kF32);
Values transposed(const Values& matrix, int64_t rows, int64_t columns);
double relative_error(const Values& found, const Values& expected);

// Returns what the program leaves in `u`, which is row-major with `n` rows.
Values run_reference(const std::vector<Instruction>& program, Values u, int64_t n);

}  // namespace muon::testing

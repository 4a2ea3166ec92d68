// Runs the instructions of kernels/common/program.hpp on one matrix.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/common/program.hpp"
#include "kernels/cpu/block.hpp"
#include "kernels/cpu/isa.hpp"
#include "kernels/cpu/parallel.hpp"

namespace muon::cpu {

// A long sum is cut into at most this many parts.
inline constexpr int64_t kMaxPartialSums = 1024;

struct ProgramRun {
  Block matrix;  // The transpose of the program's U: m x n.
  Dtype precision = Dtype::kF32;
  // Room for the wide registers, then the square ones, then n + kMaxPartialSums doubles.
  std::byte* lane = nullptr;
  std::byte* shared = nullptr;
};

// The result depends on the matrix's values alone: not on its strides, nor on the threads.
void run_program(const Kernels& kernels, Parallel& parallel, std::span<const Instruction> program,
                 const ProgramRun& run);

}  // namespace muon::cpu

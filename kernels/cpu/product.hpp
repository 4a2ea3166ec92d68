// A whole product, cut into patches for the threads.
#pragma once

#include "kernels/cpu/isa.hpp"
#include "kernels/cpu/parallel.hpp"

namespace muon::cpu {

// Denormals count as zero here, and nowhere else: they would slow some machines a hundredfold.
void multiply(const Kernels& kernels, Parallel& parallel, const Product& product);

}  // namespace muon::cpu

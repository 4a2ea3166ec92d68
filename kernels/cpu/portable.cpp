#include "kernels/cpu/simd.hpp"

namespace muon::cpu {

// 2 x 16 sums take 8 registers of 128 bits, which leaves room for the factors even in SSE2.
constinit const Kernels kPortableKernels = Simd<GenericUnit<Quad, 2, 1>>::kKernels;

}  // namespace muon::cpu

MUON_SIMD_END

#if defined(__x86_64__)

#include <immintrin.h>

#define MUON_SIMD_TARGET "avx2,fma"
#include "kernels/cpu/simd.hpp"

namespace muon::cpu {
namespace {

// 6 x 16 sums take 12 of the 16 registers.
struct Avx2 {
  using Vector = __m256;
  static constexpr int kRows = 6;
  static constexpr int kPanels = 1;
  static Vector broadcast(float value) { return _mm256_set1_ps(value); }
  static Vector multiply_add(Vector left, Vector right, Vector addend) {
    return _mm256_fmadd_ps(left, right, addend);
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = Simd<Avx2>::kKernels;

}  // namespace muon::cpu

MUON_SIMD_END

#endif

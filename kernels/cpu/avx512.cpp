#if defined(__x86_64__)

#include <immintrin.h>

#define MUON_SIMD_TARGET "avx512f,avx2,fma"
#include "kernels/cpu/simd.hpp"

namespace muon::cpu {
namespace {

// 8 x 32 sums take 16 of the 32 registers. A third panel would not fit the first cache level.
struct Avx512 {
  using Vector = __m512;
  static constexpr int kRows = 8;
  static constexpr int kPanels = 2;
  static Vector broadcast(float value) { return _mm512_set1_ps(value); }
  static Vector multiply_add(Vector left, Vector right, Vector addend) {
    return _mm512_fmadd_ps(left, right, addend);
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = Simd<Avx512>::kKernels;

}  // namespace muon::cpu

MUON_SIMD_END

#endif

#if defined(__aarch64__)

#include <arm_neon.h>

#include "kernels/cpu/simd.hpp"

namespace muon::cpu {
namespace {

// 4 x 16 sums take 16 of the 32 registers, and the four rows divide a tile evenly.
struct Neon {
  using Vector = float32x4_t;
  static constexpr int kRows = 4;
  static constexpr int kPanels = 1;
  static Vector broadcast(float value) { return vdupq_n_f32(value); }
  static Vector multiply_add(Vector left, Vector right, Vector addend) {
    return vfmaq_f32(addend, left, right);
  }
};

}  // namespace

constinit const Kernels kNeonKernels = Simd<Neon>::kKernels;

}  // namespace muon::cpu

MUON_SIMD_END

#endif

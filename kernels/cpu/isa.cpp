#include "kernels/cpu/isa.hpp"

#include <array>

#include "src/base/error.hpp"

namespace muon::cpu {
namespace {

std::array<Isa, 4> detect_isas() {
  const Kernels* avx512 = nullptr;
  const Kernels* avx2 = nullptr;
  const Kernels* neon = nullptr;
#if defined(__x86_64__)
  // These also check that the operating system saves the wide registers.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    avx2 = &kAvx2Kernels;
    if (__builtin_cpu_supports("avx512f")) avx512 = &kAvx512Kernels;
  }
#elif defined(__aarch64__)
  neon = &kNeonKernels;
#endif
  return {{{"avx512", avx512}, {"avx2", avx2}, {"neon", neon}, {"portable", &kPortableKernels}}};
}

}  // namespace

std::span<const Isa> all_isas() {
  static const std::array<Isa, 4> isas = detect_isas();
  return isas;
}

std::string runnable_isas() {
  std::string names;
  for (const Isa& isa : all_isas()) {
    if (isa.kernels != nullptr) names += concat(names.empty() ? "" : ", ", isa.name);
  }
  return names;
}

const Isa& choose_isa(std::string_view name) {
  for (const Isa& isa : all_isas()) {
    if (isa.kernels != nullptr && (name.empty() || name == isa.name)) return isa;
    if (name == isa.name) {
      fail(MUON_ERROR_UNAVAILABLE, "MUON_CPU_KERNEL is '", name,
           "', which this machine cannot run; unset it, or use one of: ", runnable_isas());
    }
  }
  refuse("MUON_CPU_KERNEL is '", name,
         "', which names no kernel; unset it, or use one of: ", runnable_isas());
}

}  // namespace muon::cpu

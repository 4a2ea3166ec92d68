// Takes the place of symmetric.cu in a build without CUTLASS.
#include "kernels/cuda/hopper/symmetric.hpp"

namespace muon::cuda::hopper {

bool is_built() { return false; }

Launcher bind(const Product& /*product*/, int /*width*/, int /*multiprocessors*/) { return {}; }

}  // namespace muon::cuda::hopper

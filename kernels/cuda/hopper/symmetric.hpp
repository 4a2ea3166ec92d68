// A product with a symmetric result, on Hopper's tensor cores: only the lower tiles are computed,
// and each is stored together with its mirror image.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "kernels/cuda/matrix_kernels.hpp"

namespace muon::cuda::hopper {

inline constexpr int kWidths[] = {128, 256};

using Launcher = std::function<cudaError_t(cudaStream_t)>;

// Whether this build has the kernel.
bool is_built();

// For a 16-bit product, in square tiles of one of kWidths. The GPU must be current. Empty on
// failure.
Launcher bind(const Product& product, int width, int multiprocessors);

}  // namespace muon::cuda::hopper

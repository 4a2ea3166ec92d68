// The main function of the suites that need a GPU. Without one, they report a skip.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstdio>

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&argc, argv);
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    std::printf("SKIPPED: there is no GPU (%s)\n", cudaGetErrorString(result));
    return kSkipped;
  }
  return RUN_ALL_TESTS();
}

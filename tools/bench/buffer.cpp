#include "buffer.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace bench {
namespace {

// The CUDA driver is opened at run time, so that the program starts where there is none.
template <typename... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver != nullptr ? dlsym(driver, name) : nullptr;
  if (function == nullptr) throw std::runtime_error(std::string("libcuda.so.1 has no ") + name);
  const int result = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (result != 0) {
    throw std::runtime_error(std::string(name) + " failed with error " + std::to_string(result));
  }
}

// The library works in the GPU's primary context, which then lasts until the program ends.
void use_gpu(int index) {
  int gpu = 0;
  void* context = nullptr;
  call_driver("cuInit", 0U);
  call_driver("cuDeviceGet", &gpu, index);
  call_driver("cuDevicePrimaryCtxRetain", &context, gpu);
  call_driver("cuCtxSetCurrent", context);
}

}  // namespace

Buffer::Buffer(const muon_mesh_info& mesh, std::vector<float> values) : count_(values.size()) {
  if (mesh.device != MUON_DEVICE_CUDA || values.empty()) {
    on_host_ = std::move(values);
    return;
  }
  use_gpu(mesh.device_index);
  call_driver("cuMemAlloc_v2", &on_gpu_, count_ * sizeof(float));
  call_driver("cuMemcpyHtoD_v2", on_gpu_, values.data(), count_ * sizeof(float));
}

Buffer::~Buffer() {
  try {
    if (on_gpu_ != nullptr) call_driver("cuMemFree_v2", on_gpu_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the step has reported it.
  }
}

std::vector<float> Buffer::read() const {
  if (on_gpu_ == nullptr) return on_host_;
  std::vector<float> values(count_);
  call_driver("cuMemcpyDtoH_v2", values.data(), on_gpu_, count_ * sizeof(float));
  return values;
}

}  // namespace bench

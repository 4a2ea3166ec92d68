// A mock of the CUDA runtime's devices, memory and launches. It has no cudaLaunchHostFunc, so a
// plugin that would stall a stream with one does not link.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "tests/cuda/mocks/compiled.hpp"
#include "tests/cuda/mocks/cudart.hpp"
#include "tests/cuda/mocks/host_kernel.hpp"

using mocks::Call;
using mocks::Machine;

namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kMemoryBytes = size_t{4} << 30;

int get_context(void** context) {
  *context = reinterpret_cast<void*>(static_cast<intptr_t>(Machine::context() + 1));
  return 0;
}

int set_context(void* context) {
  Machine::context() = static_cast<int>(reinterpret_cast<intptr_t>(context)) - 1;
  return 0;
}

// The host reads such a word while the device runs, so it is not checked for races.
int write_value(cudaStream_t stream, uintptr_t address, uint32_t value, unsigned flags) {
  auto* word = reinterpret_cast<uint32_t*>(address);
  Call call;
  if (flags != 0 || address % sizeof *word != 0) return call.refuse("a write's flags or alignment");
  if (std::ssize(call->pending) >= call->queue_depth) call.wait(call->resolve(stream)->tail);
  const auto run = [=] {
    if (Machine::get().find(word).first == nullptr) throw Machine::Stray();
    std::atomic_ref(*word).store(value);
    return true;
  };
  return call.enqueue(stream, "cuStreamWriteValue32", run, true);
}

int get_address_range(uintptr_t* base, size_t* size, uintptr_t address) {
  const auto [start, bytes] = Call()->mapping_of(reinterpret_cast<const void*>(address));
  *base = reinterpret_cast<uintptr_t>(start);
  *size = bytes;
  return start != nullptr ? cudaSuccess : cudaErrorSymbolNotFound;
}

cudaError_t find_in_driver(std::string_view name, void** address,
                           cudaDriverEntryPointQueryResult* status) {
  *address = nullptr;
  if (name == "cuCtxGetCurrent") *address = reinterpret_cast<void*>(get_context);
  if (name == "cuCtxSetCurrent") *address = reinterpret_cast<void*>(set_context);
  if (name == "cuStreamWriteValue32") *address = reinterpret_cast<void*>(write_value);
  if (name == "cuMemGetAddressRange") *address = reinterpret_cast<void*>(get_address_range);
  if (name == "cuTensorMapEncodeTiled") *address = mocks::tensor_map_encoder();
  if (status != nullptr) {
    *status =
        *address != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

// Whole pages are given back to the system, and read as zeros when they are next touched.
void zero_lazily(void* address, size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  auto* data = static_cast<std::byte*>(address);
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(data) % page);
  const size_t body = (bytes - head) / page * page;
  std::memset(data, 0, head);
  if (body > 0) madvise(data + head, body, MADV_DONTNEED);
  std::memset(data + head + body, 0, bytes - head - body);
}

// In a census, the sums that a trial of the Hopper kernel reads back are all 1, and so agree.
void copy_in_census(void* target, const void* source, size_t bytes, bool from_device,
                    bool pageable) {
  if (pageable && from_device) {
    std::fill_n(static_cast<double*>(target), bytes / sizeof(double), 1);
  } else if (!from_device || Machine::get().find(target).first->gpu < 0) {
    std::memmove(target, source, bytes);
  }
}

cudaError_t allocate(void** address, size_t bytes, bool pinned) {
  Call call;
  if (!call.allowed_in_capture("an allocation")) return cudaErrorStreamCaptureUnsupported;
  if (call->fails() || bytes > kMemoryBytes || (call->memory_full && !pinned))
    return cudaErrorMemoryAllocation;
  if (posix_memalign(address, kAlignment, bytes) != 0) return cudaErrorMemoryAllocation;
  // NaN in every type. The large blocks are left alone, so that their pages stay untouched.
  if (call->census != nullptr) {
    zero_lazily(*address, bytes);
  } else if (bytes < size_t{16} << 20) {
    std::memset(*address, 0xFF, bytes);
  }
  const int gpu = Machine::current_gpu();
  call->allocations[static_cast<std::byte*>(*address)] = {.bytes = bytes, .gpu = pinned ? -1 : gpu};
  if (!pinned) call->counters.device_bytes += static_cast<int64_t>(std::max<size_t>(bytes, 1));
  call->created();
  return cudaSuccess;
}

// The runtime may wait for the device here, but nothing is to rely on that: what is still queued
// for this memory will stray.
cudaError_t release(void* address, bool pinned) {
  Call call;
  if (address == nullptr) return cudaSuccess;
  if (!call.allowed_in_capture("freeing memory")) return cudaErrorStreamCaptureUnsupported;
  const auto found = call->allocations.find(static_cast<std::byte*>(address));
  if (found == call->allocations.end() || (found->second.gpu < 0) != pinned) {
    return call.refuse("freeing what was not allocated so");
  }
  ++call->counters.waits;
  call->allocations.erase(found);
  call->forget_cached_allocation();
  call->released();
  std::free(address);
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-non-const-parameter): the signatures are the runtime's.

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "cudaErrorMemoryAllocation";
    case cudaErrorIllegalAddress:
      return "cudaErrorIllegalAddress";
    case cudaErrorUnknown:
      return "cudaErrorUnknown";
    default:
      return "another cudaError";
  }
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return "reported by the mock"; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = Call()->driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  Call call;
  if (call->driver_version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  *count = call->num_gpus;
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  return find_in_driver(name, address, status);
}
#endif

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* name, void** address, unsigned long long /*flags*/,
                                    cudaDriverEntryPointQueryResult* status) {
  return find_in_driver(name, address, status);
}
#endif

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = std::max(Machine::context(), 0);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  Call call;
  if (gpu < 0 || gpu >= call->num_gpus) return cudaErrorInvalidDevice;
  Machine::context() = gpu;
  Machine::current_gpu();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {.name = "a test mock"};
  properties->major = 9;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*gpu*/) {
  if (attribute != cudaDevAttrMultiProcessorCount) return Call().refuse("an unknown attribute");
  *value = Call()->census != nullptr ? mocks::Census::kNumSms : mocks::kNumSms;
  return cudaSuccess;
}

// Unlike other waits, it spoils a capture in any mode.
cudaError_t cudaDeviceSynchronize() {
  Call call;
  if (const auto captures = call->captures(); !captures.empty()) {
    for (mocks::Capture* capture : captures) capture->spoiled = true;
    return call.refuse("cudaDeviceSynchronize spoiled a capture");
  }
  if (!call.allowed_in_capture("cudaDeviceSynchronize")) return cudaErrorStreamCaptureUnsupported;
  return call.wait(call->unfinished(Machine::current_gpu()));
}

cudaError_t cudaMalloc(void** address, size_t bytes) { return allocate(address, bytes, false); }

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return allocate(address, bytes, true);
}

cudaError_t cudaFree(void* address) { return release(address, false); }

cudaError_t cudaFreeHost(void* address) { return release(address, true); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Call call;
  const mocks::Allocation* allocation = call->find(pointer).first;
  *attributes = {.type = cudaMemoryTypeUnregistered, .device = -2};
  if (allocation != nullptr) {
    attributes->type = allocation->gpu < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(allocation->gpu, 0);
    attributes->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  return Call().enqueue(stream, "cudaMemsetAsync", [=] {
    if (Machine::get().census != nullptr) {
      zero_lazily(target, bytes);
      return true;
    }
    // Large blocks are fresh ones being zeroed, which need no history.
    Machine::get().access(target, std::min<size_t>(bytes, 1 << 20), true);
    std::memset(target, value, bytes);
    return true;
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Call call;
  const mocks::Allocation* from = call->find(source).first;
  const mocks::Allocation* to = call->find(target).first;
  const bool from_device = from != nullptr && from->gpu >= 0;
  const bool to_device = to != nullptr && to->gpu >= 0;
  if ((kind == cudaMemcpyHostToDevice && (from_device || !to_device)) ||
      (kind == cudaMemcpyDeviceToHost && (!from_device || to_device))) {
    return call.refuse("a copy whose kind does not fit its pointers");
  }
  const cudaError_t result =
      call.enqueue(stream, "cudaMemcpyAsync", [=, reads = from != nullptr, writes = to != nullptr] {
        if (Machine::get().census != nullptr) {
          copy_in_census(target, source, bytes, from_device, !writes);
          return true;
        }
        if (reads) Machine::get().access(source, bytes, false);
        if (writes) Machine::get().access(target, bytes, true);
        std::memmove(target, source, bytes);
        return true;
      });
  if (result != cudaSuccess || (from != nullptr && to != nullptr)) return result;
  // With pageable memory the copy blocks the host.
  stream = call->resolve(stream);
  if (stream->capture) return call.refuse("a copy with pageable memory in a capture");
  return call.wait(stream->tail);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  *attributes = {};
  return Call()->fails() ? cudaErrorUnknown : cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  if (mocks::is_compiled(function)) {
    const cudaLaunchConfig_t config{grid, block, shared_bytes, stream};
    return cudaLaunchKernelExC(&config, function, arguments);
  }
  Call call;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 || shared_bytes != 0) {
    return call.refuse("an invalid launch configuration");
  }
  const auto& kernel = *static_cast<const mocks::HostKernel*>(function);
  ++call->counters.launches;
  return call.enqueue(stream, kernel.name, kernel.bind(kernel.name, arguments, grid, block));
}

// NOLINTEND(readability-non-const-parameter)

#include "tests/faults/injector.hpp"

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>

#include "src/runtime/device.hpp"

namespace muon::test {
namespace {

// Relaxed, so that counting adds no ordering that would hide a race from ThreadSanitizer.
constexpr auto kRelaxed = std::memory_order_relaxed;

std::atomic<bool> armed = false;
std::atomic<Resource> armed_resource;
std::atomic<bool> is_persistent = false;
std::atomic<int64_t> uses_left = 0;
std::atomic<int64_t> requested_bytes = 0;
std::atomic<int64_t> live_bytes = 0;
std::atomic<int64_t> live_blocks = 0;
std::atomic<int64_t> live_threads = 0;

int64_t count_open_files() {
  int64_t count = 0;
  DIR* folder = opendir("/proc/self/fd");
  if (folder == nullptr) return 0;
  while (readdir(folder) != nullptr) ++count;
  closedir(folder);
  return count;
}

void maybe_fail(const char* call) {
  if (use_fails(Resource::kDeviceCall)) fail(MUON_ERROR_DEVICE, "injected failure of ", call);
}

class FlakyQueue final : public Queue {
 public:
  explicit FlakyQueue(std::unique_ptr<Queue> queue) : queue_(std::move(queue)) {}

  std::unique_ptr<Kernel> prepare(const Work& work, const Memory& memory) override {
    maybe_fail("prepare");
    return queue_->prepare(work, memory);
  }
  void start(int32_t num_events, bool timed) override {
    maybe_fail("start");
    queue_->start(num_events, timed);
  }
  void upload(Stream stream, std::byte* target, std::span<const std::byte> bytes) override {
    maybe_fail("upload");
    queue_->upload(stream, target, bytes);
  }
  void launch(Stream stream, Kernel& kernel, Label label) override {
    maybe_fail("launch");
    queue_->launch(stream, kernel, label);
  }
  std::shared_ptr<Completion> finish(void* caller, std::span<const std::byte> result) override {
    maybe_fail("finish");
    return queue_->finish(caller, result);
  }
  void communicate(Stream stream, const std::function<void(void*)>& call, Label label) override {
    queue_->communicate(stream, call, label);
  }
  void follow(void* caller) override { queue_->follow(caller); }
  void record(Stream stream, int32_t event) override { queue_->record(stream, event); }
  void wait(Stream stream, int32_t event) override { queue_->wait(stream, event); }
  void drain() noexcept override { queue_->drain(); }

 private:
  std::unique_ptr<Queue> queue_;
};

class FlakyDevice final : public Device {
 public:
  explicit FlakyDevice(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    maybe_fail("allocate");
    const std::shared_ptr<std::byte> block = device_->allocate(bytes);
    live_blocks.fetch_add(1, kRelaxed);
    return {block.get(), [block](std::byte* /*start*/) { live_blocks.fetch_sub(1, kRelaxed); }};
  }
  std::unique_ptr<Queue> open_queue(const QueueOptions& options) override {
    maybe_fail("open_queue");
    return std::make_unique<FlakyQueue>(device_->open_queue(options));
  }
  void copy(void* target, const void* source, int64_t bytes, void* stream) override {
    maybe_fail("copy");
    device_->copy(target, source, bytes, stream);
  }
  [[nodiscard]] int32_t index() const override { return device_->index(); }
  [[nodiscard]] int32_t num_threads() const override { return device_->num_threads(); }
  void set_num_threads(int32_t count) override { device_->set_num_threads(count); }
  void synchronize() override { device_->synchronize(); }
  void check_pointer(const void* pointer) override { device_->check_pointer(pointer); }

 private:
  std::shared_ptr<Device> device_;
};

// Each block starts with this.
struct alignas(__STDCPP_DEFAULT_NEW_ALIGNMENT__) Header {
  int64_t bytes;
};

void* take(size_t bytes) noexcept {
  requested_bytes.fetch_add(static_cast<int64_t>(bytes), kRelaxed);
  if (use_fails(Resource::kHostMemory)) return nullptr;
  auto* header = static_cast<Header*>(std::malloc(sizeof(Header) + bytes));
  if (header == nullptr) return nullptr;
  header->bytes = static_cast<int64_t>(bytes);
  live_bytes.fetch_add(header->bytes, kRelaxed);
  return header + 1;
}

void give_back(void* memory) noexcept {
  if (memory == nullptr) return;
  Header* header = static_cast<Header*>(memory) - 1;
  live_bytes.fetch_sub(header->bytes, kRelaxed);
  std::free(header);
}

template <typename Function>
Function* next_definition(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

void arm(Resource resource, int64_t nth, bool persistent) {
  armed_resource = resource;
  uses_left = nth;
  is_persistent = persistent;
  armed = true;
}

bool disarm() {
  armed = false;
  return uses_left < 0;
}

bool use_fails(Resource resource) {
  if (!armed.load(kRelaxed) || armed_resource.load(kRelaxed) != resource) return false;
  const int64_t left = uses_left.fetch_sub(1, kRelaxed);
  return left == 0 || (left < 0 && is_persistent.load(kRelaxed));
}

Holdings holdings() { return {live_bytes, live_blocks, live_threads, count_open_files()}; }

int64_t bytes_ever_requested() { return requested_bytes; }

// The names that the linker's --wrap gives to open_cpu_device().
#define MUON_OPEN_DEVICE "_ZN4muon15open_cpu_deviceERKNS_13DeviceOptionsE"
std::shared_ptr<Device> open_real_device(const DeviceOptions& options) asm(
    "__real_" MUON_OPEN_DEVICE);
std::shared_ptr<Device> open_flaky_device(const DeviceOptions& options) asm(
    "__wrap_" MUON_OPEN_DEVICE);

std::shared_ptr<Device> open_flaky_device(const DeviceOptions& options) {
  return std::make_shared<FlakyDevice>(open_real_device(options));
}

}  // namespace muon::test

#pragma GCC visibility push(default)

extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*start)(void*), void* argument) noexcept {
  using namespace muon::test;
  if (use_fails(Resource::kThread)) return EAGAIN;
  static const auto real = next_definition<decltype(pthread_create)>("pthread_create");
  const int result = real(thread, attributes, start, argument);
  if (result == 0) live_threads.fetch_add(1, kRelaxed);
  return result;
}

extern "C" int pthread_join(pthread_t thread, void** result) {
  using namespace muon::test;
  static const auto real = next_definition<decltype(pthread_join)>("pthread_join");
  live_threads.fetch_sub(1, kRelaxed);
  return real(thread, result);
}

void* operator new(size_t bytes) {
  void* memory = muon::test::take(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void* operator new[](size_t bytes) { return operator new(bytes); }
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return muon::test::take(bytes); }
void* operator new[](size_t bytes, const std::nothrow_t&) noexcept {
  return muon::test::take(bytes);
}
void operator delete(void* memory) noexcept { muon::test::give_back(memory); }
void operator delete[](void* memory) noexcept { muon::test::give_back(memory); }
void operator delete(void* memory, size_t) noexcept { muon::test::give_back(memory); }
void operator delete[](void* memory, size_t) noexcept { muon::test::give_back(memory); }

#pragma GCC visibility pop

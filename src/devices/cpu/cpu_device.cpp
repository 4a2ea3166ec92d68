#include "src/devices/cpu/cpu_device.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "kernels/cpu/isa.hpp"
#include "src/base/environment.hpp"
#include "src/devices/cpu/core_count.hpp"
#include "src/devices/cpu/cpu_queue.hpp"
#include "src/devices/cpu/thread_pool.hpp"
#include "src/plan/profile.hpp"

namespace muon {
namespace {

constexpr size_t kHugePage = size_t{2} << 20U;

const cpu::Isa& chosen_isa() { return cpu::choose_isa(environment("MUON_CPU_KERNEL")); }

// Products walk many panels at once, which small pages' address translation cannot keep up with.
void prefer_huge_pages(void* start, size_t bytes) {
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes - bytes % kHugePage, MADV_HUGEPAGE);
  }
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const DeviceOptions& options)
      : isa_(chosen_isa()), ranks_on_host_(options.ranks_on_host) {
    set_num_threads(options.num_threads);
    options.log.write(MUON_LOG_INFO, "cpu: ", isa_.name, " kernels, threads: ", num_threads());
  }

  [[nodiscard]] int32_t index() const override { return 0; }
  [[nodiscard]] int32_t num_threads() const override { return pool_.num_threads(); }

  void set_num_threads(int32_t count) override {
    pool_.resize(count > 0 ? count : cpu::share_of(cpu::find_cores(), ranks_on_host_));
  }

  // calloc leaves fresh pages untouched, so the threads that use them also place them.
  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    size_t room = static_cast<size_t>(bytes) + kAlignment;
    void* const block = bytes >= 0 ? std::calloc(room, 1) : nullptr;
    if (block == nullptr) {
      fail(MUON_ERROR_OUT_OF_MEMORY, "cannot allocate ", bytes, " bytes of host memory");
    }
    prefer_huge_pages(block, room);
    void* start = block;
    std::align(kAlignment, bytes, start, room);
    return {static_cast<std::byte*>(start), [block](std::byte* /*start*/) { std::free(block); }};
  }

  void copy(void* target, const void* source, int64_t bytes, void* /*stream*/) override {
    if (bytes > 0) std::memmove(target, source, bytes);
  }

  void synchronize() override {
    const std::scoped_lock lock(queues_mutex_);
    for (Queue* queue : queues_) queue->drain();
  }

  void check_pointer(const void* /*pointer*/) override {}

  std::unique_ptr<Queue> open_queue(const QueueOptions& options) override {
    return std::make_unique<ListedQueue>(*this, options);
  }

 private:
  // A queue that synchronize() can find.
  class ListedQueue final : public cpu::CpuQueue {
   public:
    ListedQueue(CpuDevice& device, const QueueOptions& options)
        : CpuQueue(*device.isa_.kernels, device.pool_, options.failure), device_(device) {
      const std::scoped_lock lock(device_.queues_mutex_);
      device_.queues_.push_back(this);
    }

    ~ListedQueue() override {
      drain();
      const std::scoped_lock lock(device_.queues_mutex_);
      std::erase(device_.queues_, this);
    }

   private:
    CpuDevice& device_;
  };

  const cpu::Isa& isa_;
  int32_t ranks_on_host_;
  cpu::ThreadPool pool_;
  std::mutex queues_mutex_;
  std::vector<Queue*> queues_;
};

}  // namespace

std::shared_ptr<Device> open_cpu_device(const DeviceOptions& options) {
  return std::make_shared<CpuDevice>(options);
}

std::string describe_cpu_device() {
  return concat(chosen_isa().name, " kernels (this machine runs ", cpu::runnable_isas(),
                "); default threads: ", cpu::share_of(cpu::find_cores(), 1));
}

}  // namespace muon

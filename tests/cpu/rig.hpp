// A CPU device with one queue, for running single operations.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <memory>

#include "src/devices/cpu/cpu_device.hpp"

namespace muon::testing {

inline constexpr std::chrono::minutes kPatience{2};

struct Rig {
  explicit Rig(int32_t threads)
      : device(open_cpu_device({.num_threads = threads})),
        queue(device->open_queue({.failure = failure})) {}

  void place(Space space, void* data) {
    memory.bases[static_cast<size_t>(space)] = static_cast<std::byte*>(data);
  }

  void run(const Work& work) const {
    const std::unique_ptr<Kernel> kernel = queue->prepare(work, memory);
    queue->start(0, false);
    queue->launch(Stream::kCompute, *kernel, {});
    ASSERT_TRUE(queue->finish(nullptr, {})->wait_for(kPatience));
    failure->rethrow();
  }

  std::shared_ptr<Failure> failure = std::make_shared<Failure>();
  std::shared_ptr<Device> device;
  std::unique_ptr<Queue> queue;
  Memory memory;
};

}  // namespace muon::testing

// The ranks of an NCCL channel on the mocks, with a thread and a GPU for each.
#pragma once

#include <nccl.h>

#include <barrier>
#include <numeric>
#include <thread>

#include "tests/cuda/mocks/mocks.hpp"
#include "tests/cuda/rig.hpp"

namespace muon::test {

using Floats = std::vector<float>;

inline constexpr std::chrono::milliseconds kShort{1000};

struct Member {
  [[nodiscard]] std::shared_ptr<std::byte> upload(const Floats& values) const {
    auto block = device->allocate(4 * std::ssize(values));
    device->copy(block.get(), values.data(), 4 * std::ssize(values), nullptr);
    return block;
  }

  [[nodiscard]] Floats download(const std::shared_ptr<std::byte>& block, int64_t count) const {
    Floats values(count);
    device->copy(values.data(), block.get(), 4 * count, stream);
    return values;
  }

  void join(std::chrono::milliseconds timeout, int32_t sms = 0) {
    muon_mesh_desc desc{};
    desc.nccl_id = id;
    desc.communication_sms = sms;
    channel = plugin("nccl").open_channel(desc, {rank, size, timeout}, device);
  }

  // As an optimizer's channel is made.
  [[nodiscard]] std::shared_ptr<Channel> everyone() const {
    std::vector<int32_t> members(size);
    std::iota(members.begin(), members.end(), 0);
    return channel->subgroup(members);
  }

  void meet() const { barrier.arrive_and_wait(); }

  int32_t rank;
  int32_t size;
  const ncclUniqueId* id;
  std::barrier<>& barrier;
  cudaStream_t stream;
  std::shared_ptr<Device> device;
  std::shared_ptr<Channel> channel;
};

inline bool eventually(const std::function<bool()>& condition) {
  for (int turn = 0; turn < 3000 && !condition(); ++turn)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return condition();
}

inline void on_ranks(int32_t size, const std::function<void(Member&)>& body) {
  const int64_t live = mocks::counters().live;
  ncclUniqueId id;
  plugin("nccl").unique_id(&id);
  std::barrier barrier(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int32_t rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      check_cuda(cudaSetDevice(rank));
      const CallerStream stream;
      Member member{rank, size, &id, barrier, stream.get(), open_gpu(rank)};
      try {
        body(member);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
      barrier.arrive_and_drop();
    });
  }
  threads.clear();
  EXPECT_TRUE(eventually([&] { return mocks::counters().live == live; })) << "something leaked";
}

inline float sum_over(Channel& channel, float value) {
  channel.host_collective({.data = reinterpret_cast<std::byte*>(&value), .count = 1});
  return value;
}

}  // namespace muon::test

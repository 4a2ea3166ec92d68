#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cfenv>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <semaphore>
#include <thread>

#include "kernels/cpu/isa.hpp"
#include "src/base/environment.hpp"
#include "src/devices/cpu/core_count.hpp"
#include "src/devices/cpu/thread_pool.hpp"
#include "src/plan/profile.hpp"
#include "tests/cpu/rig.hpp"

namespace muon::testing {
namespace {

using Call = std::function<void(void*)>;
using enum Stream;
using namespace std::chrono_literals;

void expect_error(muon_status status, const std::string& part, const std::function<void()>& body) {
  try {
    body();
    ADD_FAILURE() << "no error about " << part;
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), status);
    EXPECT_NE(std::string(error.what()).find(part), std::string::npos) << error.what();
  }
}

TEST(Queue, StreamsRunAtOnceAndEventsAndRunsOrderThem) {
  Rig rig(1);
  std::counting_semaphore<> gate(0);
  std::counting_semaphore<> arrived(0);
  std::string order;
  const Call held = [&](void*) {
    gate.acquire();
    order += "held ";
  };
  const Call free = [&](void*) { arrived.release(); };
  const Call waiting = [&](void*) { order += "waiting "; };
  const Call next = [&](void*) { order += "next"; };

  rig.queue->start(1, false);
  rig.queue->communicate(kTransfer, held, {.operation = 7});
  rig.queue->record(kTransfer, 0);
  rig.queue->communicate(kCompute, free, {.operation = 8});
  rig.queue->wait(kCompute, 0);
  rig.queue->communicate(kCompute, waiting, {.operation = 9});
  const auto first = rig.queue->finish(nullptr, {});
  rig.queue->start(0, false);
  rig.queue->communicate(kTransfer, next, {});
  const auto second = rig.queue->finish(nullptr, {});

  EXPECT_TRUE(arrived.try_acquire_for(kPatience));
  EXPECT_FALSE(first->wait_for(20ms));
  gate.release();
  rig.queue.reset();
  EXPECT_TRUE(second->wait_for(0ms));
  EXPECT_EQ(order, "held waiting next");
  std::array<Span, 3> spans{};
  ASSERT_EQ(first->spans().size(), 3);
  for (const Span& span : first->spans()) spans.at(span.operation - 7) = span;
  EXPECT_LT(spans[0].begin, spans[0].end);
  EXPECT_LE(spans[0].end, spans[2].begin);
}

TEST(Queue, AnUploadKeepsItsBytesAndTheResultFollowsBothStreams) {
  Rig rig(1);
  std::counting_semaphore<> gate(0);
  const Call held = [&](void*) { gate.acquire(); };
  std::array<std::byte, 1> source{std::byte{42}};
  std::array<std::byte, 1> target{};
  rig.queue->start(0, false);
  rig.queue->communicate(kTransfer, held, {});
  rig.queue->upload(kTransfer, target.data(), source);
  source = {};
  const auto completion = rig.queue->finish(nullptr, target);
  gate.release();
  ASSERT_TRUE(completion->wait_for(std::chrono::milliseconds::max()));
  target = {};
  EXPECT_EQ(completion->result()[0], std::byte{42});
}

TEST(Queue, AFailureDropsLaterWorkButEndsTheRun) {
  Rig rig(1);
  bool ran = false;
  const Call failing = [&](void*) { rig.failure->raise({MUON_ERROR_TIMEOUT, "gone"}); };
  const Call later = [&](void*) { ran = true; };
  rig.queue->start(1, false);
  rig.queue->communicate(kTransfer, failing, {});
  rig.queue->record(kTransfer, 0);
  rig.queue->wait(kCompute, 0);
  rig.queue->communicate(kCompute, later, {});
  EXPECT_TRUE(rig.queue->finish(nullptr, {})->wait_for(kPatience));
  EXPECT_FALSE(ran);
}

TEST(Queue, ThreadsBlockSignalsAndIgnoreTheHostsRoundingMode) {
  std::fesetround(FE_UPWARD);
  Rig rig(1);
  std::fesetround(FE_TONEAREST);
  int calls = 0;
  const Call inspect = [&](void*) {
    sigset_t blocked;
    pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
    EXPECT_EQ(sigismember(&blocked, SIGINT), 1);
    EXPECT_EQ(std::fegetround(), FE_TONEAREST);
    std::fesetround(FE_DOWNWARD);
    ++calls;
  };
  rig.queue->start(0, false);
  rig.queue->communicate(kCompute, inspect, {});
  rig.queue->communicate(kCompute, inspect, {});
  rig.device->synchronize();
  EXPECT_EQ(calls, 2);
  sigset_t own;
  pthread_sigmask(SIG_SETMASK, nullptr, &own);
  EXPECT_EQ(sigismember(&own, SIGINT), 0);
}

TEST(ThreadPool, NestedTasksRunOnceInTheirOwnSeatsWhileOthersShareAndResize) {
  cpu::ThreadPool pool;
  const auto share = [&] {
    for (int round = 0; round < 200; ++round) {
      std::array<std::atomic<int>, 2> seated{};
      std::array<std::array<int, 9>, 5> runs{};
      pool.for_each(5, 2, [&](int64_t outer, int64_t seat) {
        EXPECT_EQ(++seated.at(seat), 1);
        pool.for_each(9, [&](int64_t inner) { ++runs[outer][inner]; });
        if (round % 50 == 0) std::this_thread::yield();
        --seated.at(seat);
      });
      for (const auto& row : runs) EXPECT_EQ(std::ranges::count(row, 1), 9);
    }
  };
  pool.resize(4);
  const std::jthread first(share);
  const std::jthread second(share);
  for (const int32_t threads : {2, 6, 1, 3}) pool.resize(threads);
}

TEST(ThreadPool, ASharerThatHasFinishedHelpsWithNestedTasks) {
  cpu::ThreadPool pool;
  pool.resize(2);
  // A meeting of two tasks ends only if each has a thread.
  const auto meet = [](std::atomic<int>& present) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (++present; present < 2 && std::chrono::steady_clock::now() < deadline;) {
      std::this_thread::sleep_for(1ms);
    }
    EXPECT_EQ(present, 2);
  };
  std::atomic<int> outer = 0;
  std::atomic<int> inner = 0;
  pool.for_each(2, 2, [&](int64_t /*index*/, int64_t seat) {
    meet(outer);
    if (seat == 1) pool.for_each(2, [&](int64_t /*index*/) { meet(inner); });
  });
}

TEST(Device, AThreadThatCannotStartIsAnErrorAndChangesNothing) {
  Rig rig(2);
  pthread_attr_t usual;
  pthread_attr_t impossible;
  pthread_getattr_default_np(&usual);
  pthread_attr_init(&impossible);
  pthread_attr_setstacksize(&impossible, size_t{1} << 56U);
  pthread_setattr_default_np(&impossible);
  expect_error(MUON_ERROR_OUT_OF_MEMORY, "muon-worker", [&] { rig.device->set_num_threads(5); });
  expect_error(MUON_ERROR_OUT_OF_MEMORY, "muon-compute", [&] { rig.device->open_queue({}); });
  pthread_setattr_default_np(&usual);
  pthread_attr_destroy(&usual);
  pthread_attr_destroy(&impossible);
  EXPECT_EQ(rig.device->num_threads(), 2);
  rig.device->set_num_threads(5);
  EXPECT_EQ(rig.device->num_threads(), 5);
}

TEST(Device, MemoryIsAlignedAndZero) {
  const Rig rig(1);
  for (const int64_t bytes : {1, 1000, 5 << 20}) {
    const auto memory = rig.device->allocate(bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % kAlignment, 0);
    EXPECT_EQ(memory.get()[0] | memory.get()[bytes - 1], std::byte{0});
  }
}

TEST(Device, TheEnvironmentChoosesTheKernelsOrIsRefused) {
  const auto open_with = [](const char* name) {
    setenv("MUON_CPU_KERNEL", name, 1);
    open_cpu_device({});
  };
  const std::string before = environment("MUON_CPU_KERNEL");
  open_with("portable");
  EXPECT_TRUE(describe_cpu_device().starts_with("portable kernels"));
  expect_error(MUON_ERROR_INVALID_ARGUMENT, "'sse9'", [&] { open_with("sse9"); });
  for (const cpu::Isa& isa : cpu::all_isas()) {
    if (isa.kernels != nullptr) continue;
    expect_error(MUON_ERROR_UNAVAILABLE, "cannot run", [&] { open_with(isa.name); });
    expect_error(MUON_ERROR_UNAVAILABLE, "cannot run", [] { describe_cpu_device(); });
  }
  open_with(before.c_str());
}

TEST(CoreCount, RanksShareWhatTheMaskAndTheQuotaAllow) {
  EXPECT_EQ(cpu::share_of({.own = 16, .launcher = 16}, 3), 5);
  EXPECT_EQ(cpu::share_of({.own = 16, .launcher = 16}, 99), 1);
  EXPECT_EQ(cpu::share_of({.own = 16, .launcher = 16, .quota = 4}, 2), 2);
  EXPECT_EQ(cpu::share_of({.own = 2, .launcher = 16}, 1), 2);
  EXPECT_EQ(cpu::share_of({.own = 4, .launcher = 16}, 4), 4) << "the launcher bound each rank";
}

TEST(CoreCount, TheTightestControlGroupOfEitherVersionCounts) {
  const std::string root = concat(::testing::TempDir(), "muon-cgroup-", getpid());
  const auto write = [&](const std::string& path, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  };
  EXPECT_EQ(cpu::cgroup_quota(root), cpu::kNoQuota);
  write("/proc/self/cgroup", "0::/pod/job\n");
  write("/sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu::cgroup_quota(root), cpu::kNoQuota);
  write("/sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(cpu::cgroup_quota(root), 3);

  write("/proc/self/cgroup", "nonsense\n5:cpuset:/pod\n4:cpu,cpuacct:/docker/1f\n");
  write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu::cgroup_quota(root), cpu::kNoQuota);
  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "600000\n");
  EXPECT_EQ(cpu::cgroup_quota(root), 6);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace muon::testing

// How an NCCL channel ends on the mocks: in order, or by a timeout, an error or an abort.
#include <optional>

#include "tests/cuda/nccl_member.hpp"

namespace muon::test {
namespace {

using namespace std::chrono_literals;

TEST(Nccl, ASplitThatARankNeverJoinsTimesOut) {
  on_ranks(3, [](Member& self) {
    self.meet();
    self.join(kShort);
    if (self.rank != 2) {
      EXPECT_TRUE(
          fails(MUON_ERROR_TIMEOUT, "splitting", [&] { self.channel->split(std::vector{0, 1}); }));
    }
    self.meet();
  });
}

TEST(Nccl, AnOrderlyEndAbortsNothingEvenWithTransfersStillQueued) {
  const int64_t aborts = mocks::counters().aborts;
  for (const bool shuts_down : {false, true}) {
    on_ranks(4, [&](Member& self) {
      self.join(kPatience);
      auto group = self.everyone()->split(std::vector{self.rank & 2, self.rank | 1});
      const auto block = self.upload({1});
      group->collective({.data = block.get(), .count = 1}, self.stream);
      self.meet();
      if (shuts_down) self.channel->shutdown();
      group.reset();
      EXPECT_EQ(self.download(block, 1)[0], 2);
    });
  }
  EXPECT_EQ(mocks::counters().aborts, aborts);
}

TEST(Nccl, ReplaysOfOneTransferThatLastLongerThanTheTimeoutInAllAreNoTimeout) {
  on_ranks(2, [](Member& self) {
    self.meet();
    self.join(kShort);
    const auto block = self.upload({0});
    const CallerGraph graph(
        self.stream,
        [&] { self.channel->collective({.data = block.get(), .count = 1}, self.stream); },
        cudaStreamCaptureModeThreadLocal);
    // Rank 0 is always at the transfer, waiting.
    for (int replay = 0; replay < 24; ++replay) {
      if (self.rank == 1) std::this_thread::sleep_for(kShort / 20);
      graph.replay();
      if (self.rank == 1) check_cuda(cudaStreamSynchronize(self.stream));
    }
    check_cuda(cudaStreamSynchronize(self.stream));
    self.channel->check();
  });
}

TEST(Nccl, TheWatchdogEndsATransferThatNobodyWaitsForAndNamesThePeer) {
  for (const bool replayed : {false, true}) {
    on_ranks(4, [&](Member& self) {
      self.meet();
      self.join(kShort);
      std::shared_ptr<Channel> group;
      if (self.rank != 1) group = self.channel->subgroup(std::vector{0, 3, 2});
      if (self.rank == 0) {
        const auto block = self.upload({0});
        const Message message{1, block.get(), 4};
        const auto receive = [&] { group->exchange({}, {&message, 1}, self.stream); };
        std::optional<CallerGraph> graph;
        if (replayed) graph.emplace(self.stream, receive, cudaStreamCaptureModeThreadLocal);
        if (replayed) graph->replay();
        if (!replayed) receive();
        check_cuda(cudaStreamSynchronize(self.stream));
        EXPECT_TRUE(fails(MUON_ERROR_TIMEOUT, "rank 3 is gone", [&] { group->check(); }));
        EXPECT_TRUE(fails(MUON_ERROR_TIMEOUT, "rank 3", [&] { sum_over(*self.channel, 1); }));
      }
      self.meet();
    });
  }
}

TEST(Nccl, TheWatchdogFreesAHostThatIsBlockedOnAFullLaunchQueue) {
  mocks::set_queue_depth(10);
  on_ranks(2, [](Member& self) {
    self.meet();
    self.join(kShort);
    if (self.rank == 1) return;
    const auto block = self.upload({1});
    EXPECT_TRUE(fails(MUON_ERROR_TIMEOUT, "rank 1", [&] {
      for (int step = 0; step < 20; ++step) {
        self.channel->collective({.data = block.get(), .count = 1}, self.stream);
      }
    }));
    check_cuda(cudaStreamSynchronize(self.stream));
  });
  mocks::set_queue_depth(INT64_MAX);
}

TEST(Nccl, TheDeadlineRunsOnlyWhileTheDeviceIsAtTheTransfer) {
  on_ranks(2, [](Member& self) {
    self.meet();
    self.join(kShort);
    const auto block = self.upload({1});
    self.meet();
    // The mocks run this, and so reach the transfer, only once somebody waits.
    check_cuda(cudaMemsetAsync(block.get(), 0, 4, self.stream));
    self.channel->collective({.data = block.get(), .count = 1}, self.stream);
    self.meet();
    const int64_t polls = mocks::counters().polls;
    std::this_thread::sleep_for(kShort + 200ms);
    EXPECT_EQ(mocks::counters().polls, polls) << "an idle watchdog must leave NCCL alone";
    self.meet();
    EXPECT_EQ(self.download(block, 1)[0], 0);
    self.channel->check();
  });
}

TEST(Nccl, ALatePeerIsWaitedForAndAMissingOneIsNot) {
  on_ranks(2, [](Member& self) {
    if (self.rank == 1) std::this_thread::sleep_for(50ms);
    self.join(kPatience);
    if (self.rank == 1) std::this_thread::sleep_for(50ms);
    EXPECT_EQ(sum_over(*self.channel, 1), 2);
  });
  on_ranks(2, [](Member& self) {
    if (self.rank == 1) return;
    EXPECT_TRUE(fails(MUON_ERROR_TIMEOUT, "joining", [&] { self.join(50ms); }));
  });
}

TEST(Nccl, AnAsynchronousErrorEndsTheTransferLongBeforeTheTimeout) {
  on_ranks(2, [](Member& self) {
    self.join(10 * kPatience);
    self.meet();
    if (self.rank == 1) return;
    const auto block = self.upload({1});
    self.channel->collective({.data = block.get(), .count = 1}, self.stream);
    mocks::break_network();
    check_cuda(cudaStreamSynchronize(self.stream));
    EXPECT_TRUE(fails(MUON_ERROR_TRANSPORT, "remote error", [&] { self.channel->check(); }));
  });
}

TEST(Nccl, AbortFreesABlockedCallInASubgroupAndLeavesItsBufferAlone) {
  on_ranks(2, [](Member& self) {
    self.join(10 * kPatience);
    const auto group = self.channel->subgroup(std::vector{0, 1});
    if (self.rank == 0) {
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(30ms);
        self.channel->abort();
      });
      Floats value{7};
      const Collective broadcast{CollectiveKind::kBroadcast, Dtype::kF32,
                                 reinterpret_cast<std::byte*>(value.data()), 1, 1};
      EXPECT_TRUE(fails(MUON_ERROR_ABORTED, "aborted", [&] { group->host_collective(broadcast); }));
      EXPECT_EQ(value[0], 7);
      EXPECT_TRUE(
          fails(MUON_ERROR_ABORTED, "aborted", [&] { self.channel->subgroup(std::vector{0}); }));
    }
    self.meet();
  });
}

TEST(Nccl, DestroyingAChannelEndsItsTransfersAndWaitsForNoGraph) {
  on_ranks(2, [](Member& self) {
    self.join(10 * kPatience);
    if (self.rank == 1) return;
    const auto block = self.upload({1});
    const CallerGraph graph(self.stream, [&] {
      self.channel->collective({.data = block.get(), .count = 1}, self.stream);
    });
    graph.replay();
    self.channel.reset();
    // The memory that it reports its progress in must still be there.
    graph.replay();
    EXPECT_EQ(self.download(block, 1)[0], 1);
  });
}

TEST(Nccl, AfterShutdownCallsAreRefused) {
  on_ranks(3, [](Member& self) {
    self.join(kPatience);
    self.channel->shutdown();
    EXPECT_TRUE(fails(MUON_ERROR_INVALID_STATE, "shut down", [&] { sum_over(*self.channel, 1); }));
  });
}

TEST(Nccl, WhicheverCallFailsTheErrorIsReportedAndNothingLeaks) {
  int64_t nth = 1;
  for (bool failed = true; failed; ++nth) {
    on_ranks(1, [&](Member& self) {
      mocks::fail_call(nth);
      bool reported = false;
      try {
        self.join(kPatience);
        const auto group = self.everyone()->split(std::vector{0});
        const auto block = self.upload({1});
        group->connect({.count = 1});
        group->collective({.data = block.get(), .count = 1}, self.stream);
        EXPECT_EQ(sum_over(*group, 4), 4);
      } catch (const Error&) {
        reported = true;
      }
      failed = mocks::fail_call(0);
      EXPECT_EQ(reported, failed) << nth;
    });
  }
  EXPECT_GT(nth, 15);
}

}  // namespace
}  // namespace muon::test

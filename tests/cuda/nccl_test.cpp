// The NCCL channel on the mocks: joining, groups and transfers.
#include "tests/cuda/nccl_member.hpp"

namespace muon::test {
namespace {

TEST(Nccl, AnExchangeMatchesSeveralMessagesInOrderAndAllocatesNothing) {
  on_ranks(3, [](Member& self) {
    self.join(kPatience);
    const auto mine = static_cast<float>(10 * self.rank);
    const auto block = self.upload({mine, mine + 1, mine + 2, 0, 0, 0});
    const int32_t next = (self.rank + 1) % 3;
    const int32_t previous = (self.rank + 2) % 3;
    const Message sends[] = {{next, block.get(), 4}, {next, block.get() + 4, 8}};
    const Message receives[] = {{previous, block.get() + 20, 4}, {previous, block.get() + 12, 8}};
    self.channel->connect(sends, receives);
    self.meet();
    const mocks::Counters before = mocks::counters();
    for (int step = 0; step < 20; ++step) self.channel->exchange(sends, receives, self.stream);
    EXPECT_EQ(mocks::counters().allocations, before.allocations);
    EXPECT_EQ(mocks::counters().waits, before.waits);
    self.meet();
    const auto theirs = static_cast<float>(10 * previous);
    EXPECT_EQ(self.download(block, 6),
              Floats({mine, mine + 1, mine + 2, theirs + 1, theirs + 2, theirs}));
  });
}

TEST(Nccl, EachCollectiveWorksInPlaceOnTheDeviceAndOnTheHost) {
  on_ranks(3, [](Member& self) {
    self.join(kPatience);
    const auto rank = static_cast<float>(self.rank);
    for (const bool on_host : {false, true}) {
      const auto result_of = [&](Collective collective) {
        Floats values{1 + rank, 10 + rank, 100 - rank};
        const auto block = self.upload(values);
        collective.data = on_host ? reinterpret_cast<std::byte*>(values.data()) : block.get();
        if (on_host) self.channel->host_collective(collective);
        if (!on_host) self.channel->collective(collective, self.stream);
        return on_host ? values : self.download(block, 3);
      };
      using enum CollectiveKind;
      const Floats sums{6, 33, 297};
      EXPECT_EQ(result_of({.kind = kAllReduce, .count = 3}), sums);
      EXPECT_EQ(result_of({.count = 3, .reduction = Reduction::kMax}), Floats({3, 12, 100}));
      EXPECT_EQ(result_of({.kind = kAllGather, .count = 1}), Floats({1, 11, 98}));
      EXPECT_EQ(result_of({.kind = kReduceScatter, .count = 1})[self.rank], sums[self.rank]);
      EXPECT_EQ(result_of({.kind = kBroadcast, .count = 3, .root = 1}), Floats({2, 11, 99}));
      EXPECT_EQ(result_of({.kind = kReduce, .count = 3, .root = 2}) == sums, self.rank == 2);
    }
  });
}

TEST(Nccl, AnAllGatherOfEqualUnequalOrEmptyPartsMovesWhatARingDoes) {
  on_ranks(4, [](Member& self) {
    self.join(kPatience);
    for (const std::vector<int64_t>& counts :
         {std::vector<int64_t>{2, 2, 2, 2}, {3, 1, 2, 5}, {0, 4, 0, 1}, {0, 0, 0, 3}}) {
      Floats expected;
      for (int rank = 0; rank < 4; ++rank) expected.insert(expected.end(), counts[rank], rank + 1);
      const int64_t total = std::ssize(expected);
      const Floats own(counts[self.rank], self.rank + 1);
      const auto source = self.upload(own);
      const auto block = self.upload(Floats(total));
      Collective gather{.kind = CollectiveKind::kAllGatherV,
                        .data = block.get(),
                        .count = total,
                        .counts = counts,
                        .source = own.empty() ? nullptr : source.get()};
      mocks::take_traffic(self.rank);
      self.channel->collective(gather, self.stream);
      EXPECT_EQ(self.download(block, total), expected);
      const mocks::Traffic traffic = mocks::take_traffic(self.rank);
      EXPECT_EQ(traffic.sent, 4 * (total - counts[(self.rank + 1) % 4]));
      EXPECT_EQ(traffic.received, 4 * (total - counts[self.rank]));

      Floats on_host(total);
      gather.data = reinterpret_cast<std::byte*>(on_host.data());
      gather.source = reinterpret_cast<const std::byte*>(own.data());
      self.channel->host_collective(gather);
      EXPECT_EQ(on_host, expected);
    }
  });
}

TEST(Nccl, SubgroupsAreMadeByTheirMembersAloneAndOutliveTheirParent) {
  on_ranks(8, [](Member& self) {
    self.join(kPatience);
    if (self.rank == 3) return;
    const std::vector<int32_t> members{7, 0, 5, 1, 2, 6, 4};
    auto group = self.channel->subgroup(members);
    self.channel.reset();
    EXPECT_EQ(members[group->rank()], self.rank);
    EXPECT_EQ(sum_over(*group, self.rank), 25);
    if (self.rank != 5 && self.rank != 4) return;
    EXPECT_EQ(sum_over(*group->subgroup(std::vector{6, 2}), self.rank), 9);
  });
}

TEST(Nccl, SplitsShareTheirParentsResourcesAndAGroupIsMadeOnce) {
  on_ranks(5, [](Member& self) {
    self.join(kPatience);
    auto parent = self.everyone();
    const std::vector<int32_t> members[] = {{4, 0, 2}, {1, 3}, {4, 0, 2}, {1, 3}, {4, 0, 2}};
    const std::vector<int32_t>& mine = members[self.rank];
    EXPECT_EQ(mine[parent->split(mine)->rank()], self.rank);
    // The odd ranks ask for their group again, and rank 4 is left out.
    const std::vector<int32_t> next[] = {{0, 2}, {1, 3}, {0, 2}, {1, 3}, {}};
    const auto group = parent->split(next[self.rank]);
    const auto made = mocks::communicators(self.rank);
    parent.reset();
    ASSERT_EQ(made.size(), self.rank == 0 || self.rank == 2 ? 4U : 3U);
    for (size_t i = 0; i < made.size(); ++i) EXPECT_EQ(made[i].shares_parent, i >= 2);
    ASSERT_EQ(group == nullptr, self.rank == 4);
    if (!group) return;
    EXPECT_EQ(sum_over(*group, self.rank), self.rank % 2 == 0 ? 2 : 4);
  });
}

TEST(Nccl, TheRootTakesOneSmAndTheOthersNoMoreThanWasAsked) {
  for (const auto& [asked, taken] : {std::pair{0, 16}, {1, 1}, {12, 8}, {64, 64}}) {
    on_ranks(2, [asked, taken](Member& self) {
      self.join(kPatience, asked);
      const auto parent = self.everyone();
      EXPECT_EQ(parent->busy_sms(), taken);
      EXPECT_EQ(parent->split(std::vector{1, 0})->busy_sms(), taken);
      std::vector<int> blocks;
      for (const auto& one : mocks::communicators(self.rank)) blocks.push_back(one.max_blocks);
      EXPECT_EQ(blocks, std::vector({1, taken, taken}));
      EXPECT_EQ(parent->subgroup(std::vector{self.rank})->busy_sms(), 0);
    });
  }
}

TEST(Nccl, OneRanksWrongOrDifferentNumberOfSmsIsAnErrorOnAll) {
  for (const int32_t sms : {-1, 65, INT32_MIN, 8}) {
    on_ranks(3, [sms](Member& self) {
      EXPECT_TRUE(fails(sms == 8 ? MUON_ERROR_MISMATCH : MUON_ERROR_INVALID_ARGUMENT,
                        "communication_sms is " + std::to_string(sms),
                        [&] { self.join(kPatience, self.rank == 1 ? sms : 0); }));
    });
  }
}

TEST(Nccl, TransfersThatWereConnectedRunOnAFullGpuAndOthersDoNot) {
  static constexpr int64_t kPart = 2048;
  on_ranks(3, [](Member& self) {
    self.join(kPatience);
    const auto group = self.everyone()->split(std::vector{0, 1, 2});
    const auto block = self.upload(Floats(4 * kPart));
    const Message to_next[] = {{(self.rank + 1) % 3, block.get(), 4}};
    const Message from_previous[] = {{(self.rank + 2) % 3, block.get() + 4, 4}};
    const std::vector<int64_t> equal(3, kPart);
    const Collective collectives[] = {{.data = block.get(), .count = 5},
                                      {.kind = CollectiveKind::kAllGatherV,
                                       .data = block.get(),
                                       .count = 3 * kPart,
                                       .counts = equal,
                                       .source = block.get() + 12 * kPart}};
    group->connect(to_next, from_previous);
    for (const Collective& collective : collectives) group->connect(collective);
    const int64_t transfers = mocks::communicators(self.rank).back().transfers;
    group->connect(to_next, from_previous);
    for (const Collective& collective : collectives) group->connect(collective);
    EXPECT_EQ(mocks::communicators(self.rank).back().transfers, transfers);

    self.meet();
    mocks::set_memory_full(true);
    group->exchange(to_next, from_previous, self.stream);
    for (const Collective& collective : collectives) group->collective(collective, self.stream);
    check_cuda(cudaStreamSynchronize(self.stream));
    self.meet();
    EXPECT_TRUE(fails(MUON_ERROR_TRANSPORT, "starting an NCCL transfer",
                      [&] { group->exchange(from_previous, to_next, self.stream); }));
  });
  mocks::set_memory_full(false);
}

TEST(Nccl, ACaptureThatAnOldNcclWouldRegisterWronglyIsRefusedWithTheRemedy) {
  struct Case {
    int version;
    const char* graph_register;
    int64_t count;
    bool refused;
  };
  mocks::set_segment_bytes(256);
  for (const Case& it : {Case{22809, "1", 65, true},
                         {22809, "1", 64, false},
                         {22809, "0", 65, false},
                         {22902, "1", 65, false}}) {
    mocks::set_nccl_version(it.version);
    setenv("NCCL_GRAPH_REGISTER", it.graph_register, 1);
    on_ranks(2, [&](Member& self) {
      self.join(kPatience);
      const auto block = self.upload(Floats(65, 1));
      const Message message[] = {{1 - self.rank, block.get(), 4 * it.count}};
      const std::function<void()> transfers[] = {
          [&] { self.channel->collective({.data = block.get(), .count = it.count}, self.stream); },
          [&] {
            self.channel->exchange({message, self.rank == 0}, {message, self.rank == 1},
                                   self.stream);
          }};
      for (const auto& transfer : transfers) {
        const CallerGraph graph(
            self.stream,
            [&] {
              EXPECT_EQ(it.refused, static_cast<bool>(fails(MUON_ERROR_UNAVAILABLE,
                                                            "NCCL_GRAPH_REGISTER=0", transfer)));
            },
            cudaStreamCaptureModeThreadLocal);
        graph.replay();
        transfer();
        check_cuda(cudaStreamSynchronize(self.stream));
      }
      EXPECT_EQ(self.download(block, 1)[0], it.refused ? 2 : 4);
    });
  }
  unsetenv("NCCL_GRAPH_REGISTER");
  mocks::set_nccl_version(mocks::kNcclVersion);
  mocks::set_segment_bytes(0);
}

ncclComm_t host_communicator(const Member& self, bool blocking) {
  ncclComm_t comm = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking ? 1 : 0;
  ncclCommInitRankConfig(&comm, self.size, *self.id, self.size - 1 - self.rank, &config);
  for (ncclResult_t state = ncclInProgress; state == ncclInProgress; std::this_thread::yield()) {
    ncclCommGetAsyncError(comm, &state);
  }
  return comm;
}

TEST(Nccl, ABorrowedCommunicatorGivesTheRankAndIsNotNeededAfterwards) {
  for (const bool blocking : {false, true}) {
    on_ranks(3, [&](Member& self) {
      muon_mesh_desc desc{};
      desc.nccl_comm = host_communicator(self, blocking);
      EXPECT_TRUE(fails(MUON_ERROR_INVALID_ARGUMENT, "set device_index", [&] {
        plugin("nccl").open_channel(desc, {.timeout = kPatience}, open_gpu(7));
      }));
      self.channel = plugin("nccl").open_channel(desc, {.timeout = kPatience}, self.device);
      ncclCommAbort(static_cast<ncclComm_t>(desc.nccl_comm));
      EXPECT_EQ(self.channel->rank(), 2 - self.rank);
      EXPECT_EQ(sum_over(*self.channel, 1), 3);
    });
  }
}

TEST(Nccl, ABorrowedCommunicatorWhosePeerNeverComesTimesOut) {
  on_ranks(2, [](Member& self) {
    muon_mesh_desc desc{};
    desc.nccl_comm = host_communicator(self, true);
    if (self.rank == 0) {
      EXPECT_TRUE(fails(MUON_ERROR_TIMEOUT, "nccl_comm", [&] {
        plugin("nccl").open_channel(desc, {.timeout = kShort}, self.device);
      }));
    }
    self.meet();
    ncclCommAbort(static_cast<ncclComm_t>(desc.nccl_comm));
  });
}

TEST(Nccl, ADescriptionNeedsOneOfIdAndCommunicatorAndAGpu) {
  const auto& open = plugin("nccl").open_channel;
  EXPECT_TRUE(fails(MUON_ERROR_INVALID_ARGUMENT, "nccl_id", [&] { open({}, {}, open_gpu()); }));
  EXPECT_TRUE(
      fails(MUON_ERROR_INVALID_ARGUMENT, "MUON_DEVICE_CUDA", [&] { open({}, {}, nullptr); }));
}

}  // namespace
}  // namespace muon::test

// What a host may do to the library by accident. Each is safe, or a clear error.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <cfenv>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "tests/faults/job.hpp"
#include "tests/transports/mailbox.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace muon::test {
namespace {

using namespace std::chrono_literals;

Job::Values weights_after(int steps) {
  Job job(single_mesh());
  EXPECT_TRUE(ok(job.create()));
  for (int step = 0; step < steps; ++step) EXPECT_TRUE(ok(job.step()));
  return job.weights;
}

TEST(Misuse, HandlesWithWorkInFlightGoInAnyOrder) {
  const Job::Values expected = weights_after(1);
  std::array order = {0, 1, 2, 3, 4};
  do {
    Job job(single_mesh());
    ASSERT_TRUE(ok(job.create()));
    const muon_step_desc step_desc = job.step_desc();
    const muon_collective_desc collective_desc = job.collective_desc();
    Job::Values elsewhere{};
    muon_bucket* bucket = nullptr;
    muon_request* request = nullptr;
    muon_step* step = nullptr;
    ASSERT_TRUE(ok(muon_optimizer_get_bucket(job.optimizer, 0, &bucket)));
    job.tensor(0, MUON_ROLE_WEIGHT).data = elsewhere.data();
    ASSERT_TRUE(ok(muon_bucket_unshard(bucket, &collective_desc, &request)));
    job.tensor(0, MUON_ROLE_WEIGHT).data = job.weights.data();
    ASSERT_TRUE(ok(muon_step_begin(job.optimizer, &step_desc, &step)));
    for (const int handle : order) {
      if (handle == 0) muon_mesh_destroy(std::exchange(job.mesh, nullptr));
      if (handle == 1) muon_optimizer_destroy(std::exchange(job.optimizer, nullptr));
      if (handle == 2) muon_bucket_destroy(bucket);
      if (handle == 3) muon_request_destroy(request);
      if (handle == 4) muon_step_destroy(step);
    }
    ASSERT_EQ(job.weights, expected);
  } while (std::next_permutation(order.begin(), order.end()));
}

TEST(Misuse, CallsThatNeedTheStepDoneAreRefusedWhileItRuns) {
  const ScratchFolder folder;
  std::barrier both(2);
  run_jobs(thread_meshes({2}), [&](Job& job, int32_t rank) {
    EXPECT_TRUE(ok(job.create(2)));
    const muon_step_desc desc = job.step_desc();
    muon_step* step = nullptr;
    if (rank == 0) {
      EXPECT_TRUE(ok(muon_step_begin(job.optimizer, &desc, &step)));
      std::array<int64_t, 2> counts{};
      EXPECT_TRUE(gave(job.step(), MUON_ERROR_INVALID_STATE, "wait"));
      EXPECT_TRUE(gave(job.extend(), MUON_ERROR_INVALID_STATE, "wait"));
      EXPECT_TRUE(gave(job.save(folder.path()), MUON_ERROR_INVALID_STATE, "wait"));
      EXPECT_TRUE(gave(muon_optimizer_set_step_counts(job.optimizer, counts.data(), 2),
                       MUON_ERROR_INVALID_STATE, "wait"));
    }
    both.arrive_and_wait();
    EXPECT_TRUE(ok(rank == 0 ? muon_step_wait(step) : job.step()));
    muon_step_destroy(step);
    EXPECT_TRUE(ok(job.step()));
  });
}

TEST(Misuse, StepsFromSeveralThreadsRunOneAtATime) {
  Job job(single_mesh(2));
  ASSERT_TRUE(ok(job.create()));
  std::atomic<int> taken = 0;
  const auto step = [&] {
    for (int i = 0; i < 50; ++i) {
      const muon_status status = job.step();
      taken += status == MUON_OK ? 1 : 0;
      EXPECT_TRUE(status == MUON_OK || gave(status, MUON_ERROR_INVALID_STATE, "wait"));
    }
  };
  const auto meddle = [&] {
    for (int i = 0; i < 50; ++i) {
      const char* json = nullptr;
      auto info = defaults(muon_param_info_init);
      EXPECT_TRUE(ok(muon_optimizer_get_plan_json(job.optimizer, &json)));
      EXPECT_TRUE(ok(muon_optimizer_get_param_info(job.optimizer, 1, &info)));
      EXPECT_TRUE(ok(muon_mesh_set_num_threads(job.mesh, 1 + i % 3)));
    }
  };
  {
    const std::array threads = {std::jthread(step), std::jthread(step), std::jthread(step),
                                std::jthread(meddle), std::jthread(meddle)};
  }
  EXPECT_GT(taken, 0);
  EXPECT_EQ(job.weights, weights_after(taken));
}

TEST(Misuse, EachThreadKeepsItsOwnMessage) {
  Job job(single_mesh());
  job.params[0].ndim = -1;
  EXPECT_TRUE(gave(job.create(), MUON_ERROR_INVALID_ARGUMENT, "up"));
  const std::string own = muon_last_error();
  std::jthread([] {
    EXPECT_STREQ(muon_last_error(), "");
    EXPECT_NE(muon_step_wait(nullptr), MUON_OK);
  }).join();
  EXPECT_EQ(muon_last_error(), own);
}

int exit_status_of_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    std::_Exit(body() ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

TEST(Misuse, InheritedHandlesAreRefusedAfterAForkAndTheParentGoesOn) {
  std::barrier both(2);
  run_jobs(thread_meshes({2}), [&](Job& job, int32_t rank) {
    EXPECT_TRUE(ok(job.create()));
    const muon_step_desc desc = job.step_desc();
    muon_step* step = nullptr;
    both.arrive_and_wait();
    if (rank == 0) {
      EXPECT_TRUE(ok(muon_step_begin(job.optimizer, &desc, &step)));
      // A sanitizer's allocator stays locked in the child if another thread is in it at the fork.
      std::this_thread::sleep_for(100ms);
      const auto in_child = [&] {
        const bool refused = gave(muon_step_wait(step), MUON_ERROR_INVALID_STATE, "fork") &&
                             gave(job.step(), MUON_ERROR_INVALID_STATE, "fork") &&
                             gave(muon_mesh_abort(job.mesh), MUON_ERROR_INVALID_STATE, "fork");
        muon_step_destroy(step);
        job.destroy();
        return refused;
      };
      EXPECT_EQ(exit_status_of_child(in_child), 0);
    }
    both.arrive_and_wait();
    EXPECT_TRUE(ok(rank == 0 ? muon_step_wait(step) : job.step()));
    muon_step_destroy(step);
  });
}

TEST(Misuse, TheChildOfAForkMayMakeItsOwnHandles) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start threads after a fork";
#endif
  const Job::Values expected = weights_after(1);
  Job inherited(single_mesh(2));
  ASSERT_TRUE(ok(inherited.create()));
  std::this_thread::sleep_for(100ms);
  EXPECT_EQ(exit_status_of_child([&] { return weights_after(1) == expected; }), 0);
}

[[noreturn]] void exit_in_mid_step() {
  static const std::vector<muon_mesh*> meshes = thread_meshes({2});
  static const std::array jobs = {new Job(meshes[0]), new Job(meshes[1])};
  std::jthread peer([] { jobs[1]->create(); });
  jobs[0]->create();
  peer.join();
  const muon_step_desc desc = jobs[0]->step_desc();
  static muon_step* step = nullptr;
  std::exit(muon_step_begin(jobs[0]->optimizer, &desc, &step));
}

TEST(Misuse, ExitWithLiveHandlesAndABlockedStepIsClean) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_in_mid_step(), testing::ExitedWithCode(0), "^$");
}

TEST(Aliasing, TensorsThatAStepWritesMayNotOverlapAnother) {
  Job job(single_mesh());
  ASSERT_TRUE(ok(job.create()));
  const auto with = [&](int32_t param, muon_role role, float* data) {
    void* own = std::exchange(job.tensor(param, role).data, data);
    const muon_status status = job.step();
    job.tensor(param, role).data = own;
    return status;
  };
  EXPECT_TRUE(
      gave(with(1, MUON_ROLE_WEIGHT, job.weights[0].data()), MUON_ERROR_INVALID_ARGUMENT, "down"));
  EXPECT_TRUE(
      gave(with(1, MUON_ROLE_WEIGHT, &job.weights[0][5]), MUON_ERROR_INVALID_ARGUMENT, "down"));
  EXPECT_TRUE(
      gave(with(0, MUON_ROLE_GRAD, job.weights[0].data()), MUON_ERROR_INVALID_ARGUMENT, "up"));
  EXPECT_TRUE(
      gave(with(0, MUON_ROLE_GRAD, job.weights[2].data()), MUON_ERROR_INVALID_ARGUMENT, "bias"));

  const std::array<int64_t, 2> shape = {Job::kRows, Job::kColumns};
  const std::array<int64_t, 2> one_row_repeated = {0, 1};
  muon_tensor& weight = job.tensor(0, MUON_ROLE_WEIGHT);
  weight.shape = shape.data();
  weight.strides = one_row_repeated.data();
  weight.ndim = 2;
  EXPECT_TRUE(gave(job.step(), MUON_ERROR_INVALID_ARGUMENT, "up"));
  EXPECT_EQ(job.weights, Job::Values{});
}

TEST(Aliasing, AGradientMayServeTwoParameters) {
  Job job(single_mesh());
  ASSERT_TRUE(ok(job.create()));
  job.tensor(1, MUON_ROLE_GRAD).data = job.grads[0].data();
  EXPECT_TRUE(ok(job.step()));
  EXPECT_EQ(job.weights[1], weights_after(1)[0]);
}

TEST(Aliasing, WeightsMayBeColumnsOfOneBuffer) {
  Job job(single_mesh());
  ASSERT_TRUE(ok(job.create()));
  const std::array<int64_t, 2> shape = {Job::kRows, Job::kColumns};
  const std::array<int64_t, 2> strides = {2 * Job::kColumns, 1};
  std::array<float, 2 * Job::kRows * Job::kColumns> fused{};
  for (const int32_t param : {0, 1}) {
    muon_tensor& weight = job.tensor(param, MUON_ROLE_WEIGHT);
    weight.data = &fused[param * Job::kColumns];
    weight.shape = shape.data();
    weight.strides = strides.data();
    weight.ndim = 2;
  }
  EXPECT_TRUE(ok(job.step()));
  EXPECT_EQ(fused.back(), weights_after(1)[1].back());
}

TEST(Aliasing, AShardMayLieWithinItsFullWeight) {
  run_jobs(thread_meshes({2}), [](Job& job, int32_t rank) {
    EXPECT_TRUE(ok(job.create()));
    constexpr int64_t kHalf = Job::kRows * Job::kColumns / 2;
    float* shard = &job.full[0][rank * kHalf];
    std::fill_n(shard, kHalf, rank + 1);
    job.tensor(0, MUON_ROLE_WEIGHT).data = shard;
    EXPECT_TRUE(ok(job.unshard()));
    for (int64_t i = 0; i < 2 * kHalf; ++i) EXPECT_EQ(job.full[0][i], i < kHalf ? 1 : 2);
  });
}

TEST(Callbacks, AnExchangeThatThrowsFailsTheStepWithItsWords) {
  static constexpr std::array kSizes = {2};
  Mailbox mailbox;
  std::atomic<bool> broken = false;
  mailbox.intercept = [&](int32_t /*rank*/, const muon_exchange& /*exchange*/) -> muon_status {
    if (broken) throw std::runtime_error("link down");
    return MUON_OK;
  };
  std::barrier both(2);
  run_jobs({nullptr, nullptr}, [&](Job& /*without_mesh*/, int32_t rank) {
    const muon_callbacks callbacks = mailbox.callbacks(rank);
    muon_mesh_desc desc = mesh_desc(kSizes);
    desc.transport = MUON_TRANSPORT_CALLBACK;
    desc.callbacks = &callbacks;
    desc.rank = rank;
    muon_mesh* mesh = nullptr;
    EXPECT_TRUE(ok(muon_mesh_create(&desc, &mesh)));
    Job job(mesh);
    EXPECT_TRUE(ok(job.create()));
    both.arrive_and_wait();
    broken = true;
    EXPECT_TRUE(gave(job.step(), MUON_ERROR_TRANSPORT, "link down"));
    EXPECT_EQ(job.weights, Job::Values{});
  });
  EXPECT_EQ(mailbox.releases, 2);
}

TEST(Callbacks, AreReleasedOnceHoweverTheMeshIsRefused) {
  static constexpr std::array kSizes = {2};
  struct Call {
    muon_mesh_desc desc = mesh_desc(kSizes);
    int64_t newer_field = 1;
    muon_callbacks callbacks{};
    muon_mesh** result = nullptr;
  };
  const std::array<void (*)(Call&), 6> mistakes = {
      [](Call& call) { call.result = nullptr; },
      [](Call& call) { call.desc.struct_size += sizeof call.newer_field; },
      [](Call& call) { call.desc.rank = 2; },
      [](Call& call) { call.desc.timeout_ms = -1; },
      [](Call& call) { call.callbacks.reserved = 1; },
      [](Call& call) { call.callbacks.exchange = nullptr; }};
  for (const auto& mistake : mistakes) {
    Mailbox mailbox;
    muon_mesh* mesh = nullptr;
    Call call{.callbacks = mailbox.callbacks(0), .result = &mesh};
    call.desc.transport = MUON_TRANSPORT_CALLBACK;
    call.desc.callbacks = &call.callbacks;
    mistake(call);
    EXPECT_EQ(muon_mesh_create(&call.desc, call.result), MUON_ERROR_INVALID_ARGUMENT);
    EXPECT_EQ(mailbox.releases, 1) << muon_last_error();
  }
}

TEST(Callbacks, ALogThatThrowsChangesNothing) {
  static constexpr std::array kSizes = {1};
  int lines = 0;
  muon_mesh_desc desc = mesh_desc(kSizes);
  desc.log_user = &lines;
  desc.log = [](void* user, int32_t /*level*/, const char* /*message*/) {
    ++*static_cast<int*>(user);
    throw std::runtime_error("disk full");
  };
  muon_mesh* mesh = nullptr;
  ASSERT_TRUE(ok(muon_mesh_create(&desc, &mesh)));
  Job job(mesh);
  EXPECT_TRUE(ok(job.create()));
  EXPECT_TRUE(ok(job.step()));
  EXPECT_GT(lines, 0);
  EXPECT_EQ(job.weights, weights_after(1));
}

// Rounds upwards, traps on invalid operations, and on x86 flushes denormals.
void enter_unusual_float_mode() {
  std::fesetround(FE_UPWARD);
  std::feclearexcept(FE_ALL_EXCEPT);
#ifdef __x86_64__
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
  _mm_setcsr(_mm_getcsr() | 0x8040U);
#endif
}

std::array<uint32_t, 3> float_mode() {
  std::array<uint32_t, 3> mode = {static_cast<uint32_t>(std::fegetround()),
                                  static_cast<uint32_t>(std::fetestexcept(FE_ALL_EXCEPT))};
#ifdef __x86_64__
  mode[2] = _mm_getcsr();
#endif
  return mode;
}

TEST(Neighbours, TheCallersFloatModeIsLeftAsFoundAndChangesNoBit) {
  std::array<std::array<Job::Values, 2>, 2> weights{};
  const ScratchFolder folder;
  for (const int unusual : {0, 1}) {
    run_jobs(thread_meshes({2}), [&](Job& job, int32_t rank) {
      const double not_a_number = std::numeric_limits<double>::quiet_NaN();
      job.grads[2].fill(1e-40F);
      job.groups[0].scale = MUON_SCALE_RATIO;
      job.groups[0].safety_factor = 1.03;
      if (unusual == 1 && rank == 1) enter_unusual_float_mode();
      const auto before = float_mode();
      const std::array statuses = {job.create(),
                                   job.step(),
                                   job.early_step(),
                                   job.unshard(),
                                   job.save(folder.path()),
                                   job.load(folder.path())};
      job.groups[0].lr = not_a_number;
      const muon_status refusal = job.create();
      const auto after = float_mode();
      std::fesetenv(FE_DFL_ENV);
      EXPECT_EQ(statuses, decltype(statuses){});
      EXPECT_EQ(refusal, MUON_ERROR_INVALID_ARGUMENT);
      EXPECT_EQ(after, before);
      weights[unusual][rank] = job.weights;
    });
  }
  EXPECT_EQ(weights[0], weights[1]);
}

// A thread that polls is put to sleep again and again, and one that spins uses the whole time.
TEST(Neighbours, ThreadsThatAreIdleOrWaitForAPeerSleep) {
  std::barrier both(2);
  run_jobs(thread_meshes({2}), [&](Job& job, int32_t rank) {
    EXPECT_TRUE(ok(muon_mesh_set_num_threads(job.mesh, 3)));
    EXPECT_TRUE(ok(job.create()));
    EXPECT_TRUE(ok(job.step()));
    both.arrive_and_wait();
    if (rank == 1) {
      rusage before{};
      rusage after{};
      std::this_thread::sleep_for(200ms);
      getrusage(RUSAGE_SELF, &before);
      const std::clock_t started = std::clock();
      std::this_thread::sleep_for(300ms);
      getrusage(RUSAGE_SELF, &after);
      EXPECT_LT(after.ru_nvcsw - before.ru_nvcsw, 20);
      EXPECT_LT(std::clock() - started, CLOCKS_PER_SEC / 20);
    }
    EXPECT_TRUE(ok(job.step()));
  });
}

}  // namespace
}  // namespace muon::test

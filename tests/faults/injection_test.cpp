// Fails the Nth allocation, thread start, device call and transfer of a whole job, for every N.
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <thread>

#include "tests/faults/injector.hpp"
#include "tests/faults/job.hpp"
#include "tests/transports/mailbox.hpp"

namespace muon::test {
namespace {

constexpr int32_t kMostRanks = 2;

struct Sweep {
  const char* name;
  Resource resource;
  muon_status expected;
  int32_t ranks;
  bool persistent;
  int64_t fewest_uses;  // Fewer would mean that the injection no longer reaches the library.

  friend void PrintTo(const Sweep& sweep, std::ostream* out) { *out << sweep.name; }
};

struct Ending {
  muon_status status = MUON_OK;
  const char* call = "";
  std::array<char, 300> message{};
  Job::Values weights{};
  bool finished = false;

  bool proceed(const char* name, muon_status result) {
    if (result == MUON_OK) return true;
    call = name;
    status = result;
    std::snprintf(message.data(), message.size(), "%s", muon_last_error());
    return false;
  }
};

using Endings = std::array<Ending, kMostRanks>;

// A rank with peers stops at its first error. One alone tries the call again: either the error has
// changed nothing, or the optimizer says that it has failed. An early step is the exception: an
// error skips only its bucket.
void live(muon_mesh* mesh, const char* folder, bool alone, Ending& ending) {
  Job job(mesh);
  const auto run = [&](const char* name, const auto& call) {
    return ending.proceed(name, call()) || (alone && call() == MUON_OK);
  };
  const char* json = nullptr;
  ending.finished =
      run("create", [&] { return job.create(2); }) && run("step", [&] { return job.step(); }) &&
      run("extend", [&] { return job.extend(); }) &&
      run("save", [&] { return job.save(folder); }) && run("step", [&] { return job.step(); }) &&
      run("load", [&] { return job.load(folder); }) &&
      ending.proceed("early step", job.early_step()) &&
      run("unshard", [&] { return job.unshard(); }) &&
      run("reduce", [&] { return job.reduce(); }) &&
      run("plan", [&] { return muon_optimizer_get_plan_json(job.optimizer, &json); }) &&
      run("shutdown", [&] { return muon_mesh_shutdown(job.mesh); });
  ending.weights = job.weights;
}

// One run of a job. The test's own threads exist before anything can fail.
class Attempt {
 public:
  Attempt(const Sweep& sweep, int64_t nth) : sizes_{sweep.ranks}, desc_(mesh_desc(sizes_)) {
    desc_.num_threads = sweep.resource == Resource::kThread ? 3 : 1;
    // The mailbox cannot tell a rank that its peer has left, so its ranks fail together.
    mailbox_.intercept = [&](int32_t /*rank*/, const muon_exchange& /*exchange*/) -> muon_status {
      if (!use_fails(Resource::kTransfer)) return MUON_OK;
      for (const muon_callbacks& port : ports_) port.abort(port.user);
      return MUON_ERROR_TRANSPORT;
    };
    ports_ = {mailbox_.callbacks(0), mailbox_.callbacks(1)};
    const bool by_callback = sweep.resource == Resource::kTransfer;
    std::vector<std::jthread> threads;
    threads.reserve(sweep.ranks);
    for (int32_t rank = 0; rank < sweep.ranks; ++rank) {
      threads.emplace_back(
          [=, this] { by_callback ? run_by_callback(rank) : run_on_threads(rank); });
    }
    arm(sweep.resource, nth, sweep.persistent);
    armed_.count_down();
    threads.clear();
    injected = disarm();
    if (by_callback) {
      EXPECT_EQ(mailbox_.releases, sweep.ranks);
    }
  }

  Endings endings;
  bool injected = false;

 private:
  void run_on_threads(int32_t rank) {
    armed_.wait();
    if (rank == 0) {
      endings[0].proceed("mesh", muon_mesh_create_threads(&desc_, meshes_.data(), sizes_[0]));
      created_.count_down();
    }
    created_.wait();
    if (meshes_[rank] != nullptr)
      live(meshes_[rank], folder_.path(), sizes_[0] == 1, endings[rank]);
  }

  void run_by_callback(int32_t rank) {
    armed_.wait();
    muon_mesh_desc desc = desc_;
    desc.transport = MUON_TRANSPORT_CALLBACK;
    desc.callbacks = &ports_[rank];
    desc.rank = rank;
    if (endings[rank].proceed("mesh", muon_mesh_create(&desc, &meshes_[rank]))) {
      live(meshes_[rank], folder_.path(), false, endings[rank]);
    }
  }

  std::array<int32_t, 1> sizes_;
  muon_mesh_desc desc_;
  ScratchFolder folder_;
  Mailbox mailbox_;
  std::array<muon_callbacks, kMostRanks> ports_{};
  std::array<muon_mesh*, kMostRanks> meshes_{};
  std::latch armed_{1};
  std::latch created_{1};
};

// The library may do without something, such as a sort's buffer; then the result must not change.
void expect_error_or_same_result(const Sweep& sweep, const Endings& endings, const Endings& clean) {
  bool reported = false;
  bool finished = true;
  for (int32_t rank = 0; rank < sweep.ranks; ++rank) {
    const Ending& ending = endings[rank];
    reported |= ending.status == sweep.expected;
    finished &= ending.finished;
    EXPECT_TRUE(!ending.finished || ending.weights == clean[rank].weights) << ending.call;
    if (ending.status == MUON_OK) continue;
    // Memory that runs out while a step's input is read counts as that rank's refusal.
    const bool from_peer = sweep.ranks > 1 && (ending.status == MUON_ERROR_TRANSPORT ||
                                               ending.status == MUON_ERROR_INVALID_ARGUMENT);
    EXPECT_TRUE((ending.status == sweep.expected || from_peer) && ending.message[0] != '\0')
        << ending.call << ": " << muon_status_name(ending.status) << ": " << ending.message.data();
  }
  EXPECT_TRUE(reported || (finished && sweep.resource == Resource::kHostMemory))
      << endings[0].call << ": " << endings[0].message.data() << "; " << endings[1].message.data();
}

// Sanitizer runs take every few N, to save time.
int64_t stride() {
  const char* setting = std::getenv("MUON_TEST_INJECTION_STRIDE");
  return setting == nullptr ? 1 : std::stoll(setting);
}

class Injection : public testing::TestWithParam<Sweep> {};

TEST_P(Injection, EveryFailureIsAnErrorAndLeaksNothing) {
  const Sweep& sweep = GetParam();
  const Endings clean = Attempt(sweep, INT64_MAX).endings;
  ASSERT_EQ(clean[0].status, MUON_OK) << clean[0].call << ": " << clean[0].message.data();
  int64_t nth = 0;
  for (; !HasFailure(); nth += sweep.resource == Resource::kHostMemory ? stride() : 1) {
    SCOPED_TRACE(nth);
    const Holdings before = holdings();
    if (const Attempt attempt(sweep, nth); attempt.injected) {
      expect_error_or_same_result(sweep, attempt.endings, clean);
    } else {
      break;
    }
    const Holdings after = holdings();
    EXPECT_EQ(after.bytes, before.bytes);
    EXPECT_EQ(after.device_blocks, before.device_blocks);
    EXPECT_EQ(after.threads, before.threads);
    EXPECT_EQ(after.files, before.files);
  }
  EXPECT_GE(nth, sweep.fewest_uses);
  std::printf("%s: %s uses\n", sweep.name, std::to_string(nth).c_str());
}

INSTANTIATE_TEST_SUITE_P(
    WholeJob, Injection,
    testing::Values(
        Sweep{"allocation", Resource::kHostMemory, MUON_ERROR_OUT_OF_MEMORY, 1, false, 500},
        Sweep{"allocation_of_a_peer", Resource::kHostMemory, MUON_ERROR_OUT_OF_MEMORY, 2, false,
              500},
        Sweep{"all_later_allocations", Resource::kHostMemory, MUON_ERROR_OUT_OF_MEMORY, 1, true,
              500},
        Sweep{"thread_start", Resource::kThread, MUON_ERROR_OUT_OF_MEMORY, 2, false, 8},
        Sweep{"device_call", Resource::kDeviceCall, MUON_ERROR_DEVICE, 1, false, 50},
        Sweep{"device_call_of_a_peer", Resource::kDeviceCall, MUON_ERROR_DEVICE, 2, false, 50},
        Sweep{"transfer", Resource::kTransfer, MUON_ERROR_TRANSPORT, 2, false, 50}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace muon::test

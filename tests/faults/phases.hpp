// The calls in which a peer can fail, for the suites on threads and on MPI processes.
#pragma once

#include <array>
#include <cmath>
#include <ostream>

#include "tests/faults/job.hpp"

namespace muon::test {

struct Phase {
  const char* name;
  // What an error must name, besides the rank.
  const char* subject;
  // What all ranks do first.
  muon_status (*prepare)(Job& job, const char* folder);
  muon_status (*call)(Job& job, const char* folder);

  friend void PrintTo(const Phase& phase, std::ostream* out) { *out << phase.name; }
};

inline muon_status warm_up(Job& job, const char* folder) {
  muon_status status = job.create();
  if (status == MUON_OK) status = job.step();
  if (status == MUON_OK) status = job.unshard();
  return status == MUON_OK ? job.save(folder) : status;
}

inline constexpr std::array kPhases = {
    Phase{"create", "", [](Job&, const char*) -> muon_status { return MUON_OK; },
          [](Job& job, const char*) { return job.create(); }},
    Phase{"step", "", warm_up, [](Job& job, const char*) { return job.step(); }},
    Phase{"early_step", "first", warm_up, [](Job& job, const char*) { return job.early_step(); }},
    Phase{"unshard", "first", warm_up, [](Job& job, const char*) { return job.unshard(); }},
    Phase{"first_reduce", "first", warm_up, [](Job& job, const char*) { return job.reduce(); }},
    Phase{"save", "", warm_up, [](Job& job, const char* folder) { return job.save(folder); }},
    Phase{"load", "", warm_up, [](Job& job, const char* folder) { return job.load(folder); }}};

// Gives every phase a bad argument, or takes it away again.
inline void set_bad_argument(Job& job, bool bad) {
  job.groups[0].lr = bad ? NAN : defaults(muon_group_desc_init).lr;
  for (int32_t param = 0; param < Job::kParams; ++param) {
    for (const muon_role role : {MUON_ROLE_WEIGHT, MUON_ROLE_GRAD}) {
      job.tensor(param, role).dtype = bad ? 99 : MUON_DTYPE_F32;
    }
  }
}

// One of three ranks, the last, passes a bad argument; then all try again.
inline void expect_refusal_on_every_rank(const Phase& phase, Job& job, int32_t rank,
                                         const char* folder) {
  ASSERT_TRUE(ok(phase.prepare(job, folder)));
  const std::array before = {job.weights, job.grads, job.full};
  set_bad_argument(job, rank == 2);
  EXPECT_TRUE(
      gave(phase.call(job, folder), MUON_ERROR_INVALID_ARGUMENT, rank == 2 ? "" : "rank 2"));
  EXPECT_TRUE(before == (std::array{job.weights, job.grads, job.full}));
  set_bad_argument(job, false);
  EXPECT_TRUE(ok(phase.call(job, folder)));
}

// A survivor's call when the last rank never makes its own. Which of the survivors times out first,
// and tells the other, is a race.
inline void expect_peer_failure(const Phase& phase, Job& job, const char* folder) {
  const muon_status status = phase.call(job, folder);
  const std::string message = muon_last_error();
  EXPECT_TRUE(status == MUON_ERROR_TIMEOUT || status == MUON_ERROR_TRANSPORT) << message;
  const bool names_rank =
      message.find("rank 2") != std::string::npos || message.find(", 2") != std::string::npos;
  EXPECT_TRUE(names_rank) << message;
  EXPECT_NE(message.find(phase.subject), std::string::npos) << message;
}

}  // namespace muon::test

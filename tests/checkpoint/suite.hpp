// What the suites of the checkpoint core share.
#pragma once

#include <gtest/gtest.h>

#include "src/checkpoint/checksum.hpp"
#include "src/checkpoint/manifest.hpp"
#include "tests/checkpoint/faults.hpp"
#include "tests/checkpoint/job.hpp"
#include "tests/checkpoint/scratch.hpp"

namespace muon::test {

using checkpoint::kManifestName;

inline void PrintTo(const Outcome& outcome, std::ostream* stream) {
  *stream << outcome.status << ": " << outcome.message;
}

inline const Outcome kOk;

// A matrix that is sharded, and one that is replicated.
inline std::vector<Entry> small_model(int ranks) {
  return {{"layers.0.up", {5, 3}, sharded({5, 3}, 0, ranks)},
          {"layers.0.down", {3, 4}, replicated({3, 4}, ranks)}};
}

inline testing::AssertionResult failed_with(const Outcome& outcome, muon_status status,
                                            const std::string& part) {
  if (outcome.status == status && outcome.says(part)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "got " << outcome.status << ": " << outcome.message;
}

// The version in a small model's checkpoint; or 0 if it cannot be loaded, and -1 if it is a
// mixture.
inline int saved_version(const std::string& path) {
  Job job(small_model(1), path, 0);
  if (job.load() != kOk) return 0;
  const auto version = static_cast<int>(job.requests[0].params[0].steps);
  return job.holds(version) ? version : -1;
}

}  // namespace muon::test

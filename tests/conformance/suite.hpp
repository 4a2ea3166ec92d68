// Shorthands for the suite's tests.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>

#include "tests/conformance/target.hpp"
#include "tests/support/compare.hpp"

// Reports the test as skipped on a back end with too few ranks.
#define REQUIRE_RANKS(count) \
  if (target().backend.max_ranks() < (count)) GTEST_SKIP() << "needs " << (count) << " ranks"

namespace muon::test {

inline constexpr muon_dtype kPrecisions[] = {MUON_DTYPE_F32, MUON_DTYPE_BF16, MUON_DTYPE_F16};

inline testing::AssertionResult conforms(const Scenario& scenario) {
  const std::string findings = verify(scenario, target().backend);
  return findings.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << findings;
}

inline Results run_on_target(const Scenario& scenario) { return run(scenario, target().backend); }

// Two ranks, or one where the back end has no more.
inline std::vector<Axis> small_mesh() {
  return {{"dp", std::min(2, target().backend.max_ranks())}};
}

inline std::vector<Param> copies_of(const Param& param, int count) {
  std::vector<Param> params(count, param);
  for (int i = 0; i < count; ++i) params[i].name += std::to_string(i);
  return params;
}

}  // namespace muon::test

// What the conformance suite runs on. Each program that links the suite defines target().
#pragma once

#include "tests/support/backend.hpp"

namespace muon::test {

struct Target {
  Backend& backend;
  int random_scenarios = 0;  // In fp32; a fifth as many run in each 16-bit precision.
  bool full_size = true;     // False for a slow emulation: the largest matrices are left out.
};

Target target();

}  // namespace muon::test

// Checks a scenario's schedules on every rank without running them, for any device.
#pragma once

#include <memory>
#include <string>

#include "tests/support/scenario.hpp"

namespace muon {
struct Plan;
}

namespace muon::test {

// The plan that the library makes for the scenario on that kind of device.
std::shared_ptr<const Plan> plan_of(const Scenario& scenario, muon_device device);

// For the step, whole and early, and for each bucket's unshard and reduction: no race over three
// runs and the caller's stream, declared ranges that cover the real ones, and communication that
// matches across ranks. Returns what is wrong, or nothing.
std::string check_schedules(const Scenario& scenario, muon_device device);

}  // namespace muon::test

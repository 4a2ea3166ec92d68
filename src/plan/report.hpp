#pragma once

#include <cstdint>
#include <string>

#include "src/plan/plan.hpp"

namespace muon {

// The plan as JSON. Where a matrix has several owners, it names the one that serves `rank`.
std::string plan_json(const Plan& plan, int32_t rank);

// One line for the log.
std::string plan_summary(const Plan& plan, int32_t rank);

}  // namespace muon

// Whether the ranges that operations declare cover what their routes and transfers really touch.
#pragma once

#include <string>

#include "src/plan/plan.hpp"
#include "src/schedule/schedule.hpp"

namespace muon::test {

// Walks every element of every route, so it suits small models. Also requires that operations stay
// within the workspace, and that none writes an element of it twice. Empty if all is well.
std::string check_footprints(const Plan& plan, const Schedule& schedule);

}  // namespace muon::test

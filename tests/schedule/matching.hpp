// Whether the ranks' communication matches in order and size.
#pragma once

#include <string>
#include <vector>

#include "src/schedule/schedule.hpp"

namespace muon::test {

// Plays one schedule for each rank under the strictest transport: nothing is buffered, and each
// call, a team's creation too, blocks until its peers are in theirs. Empty if all ranks get to the
// end.
std::string check_communication(const std::vector<Schedule>& schedules);

}  // namespace muon::test

// How many threads a rank should use when it is not told.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

namespace muon::cpu {

inline constexpr int32_t kNoQuota = std::numeric_limits<int32_t>::max();

struct Cores {
  int32_t own = 1;       // In this thread's affinity mask.
  int32_t launcher = 1;  // In the parent process's, which a launcher may have divided among ranks.
  int32_t quota = kNoQuota;
};

Cores find_cores();

// The tightest CPU limit of this process's control groups (v1 or v2), rounded up. `root` is put
// before /proc and /sys.
int32_t cgroup_quota(const std::string& root);

int32_t share_of(const Cores& cores, int32_t ranks_on_host);

}  // namespace muon::cpu

#include "src/devices/cpu/core_count.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "src/base/text.hpp"

namespace muon::cpu {
namespace {

int32_t affinity_of(pid_t process) {
  std::array<cpu_set_t, 8> sets{};  // For 8,192 CPUs, the most that Linux is built for.
  if (sched_getaffinity(process, sizeof sets, sets.data()) != 0) return 1;
  return CPU_COUNT_S(sizeof sets, sets.data());
}

std::string first_line(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

// `limit` is a quota and a period. "max", -1 and a missing file all mean that there is none.
int32_t parse_quota(const std::string& limit) {
  char* rest = nullptr;
  const int64_t quota = std::strtoll(limit.c_str(), &rest, 10);
  const int64_t period = std::strtoll(rest, nullptr, 10);
  if (quota <= 0 || period <= 0) return kNoQuota;
  return static_cast<int32_t>(std::min<int64_t>((quota - 1) / period + 1, kNoQuota));
}

int32_t quota_in(const std::string& folder) {
  return std::min(parse_quota(first_line(folder + "/cpu.max")),
                  parse_quota(first_line(folder + "/cpu.cfs_quota_us") + " " +
                              first_line(folder + "/cpu.cfs_period_us")));
}

// Ancestors limit a group too. In a container, the group is often mounted as the root.
int32_t quota_up_from(const std::string& mount, std::string group) {
  int32_t quota = quota_in(mount);
  for (; group.size() > 1 && group.front() == '/'; group.resize(group.rfind('/'))) {
    quota = std::min(quota, quota_in(mount + group));
  }
  return quota;
}

}  // namespace

int32_t cgroup_quota(const std::string& root) {
  int32_t quota = kNoQuota;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // Each line is id:controllers:group, with no controllers in version 2.
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    const bool has_cpu = concat(",", controllers, ",").find(",cpu,") != std::string::npos;
    if (!controllers.empty() && !has_cpu) continue;
    const std::string mount = concat(root, "/sys/fs/cgroup", has_cpu ? "/cpu" : "");
    quota = std::min(quota, quota_up_from(mount, line.substr(second + 1)));
  }
  return quota;
}

Cores find_cores() {
  return {.own = affinity_of(0), .launcher = affinity_of(getppid()), .quota = cgroup_quota("")};
}

int32_t share_of(const Cores& cores, int32_t ranks_on_host) {
  const int32_t shared = std::min(std::max(cores.own, cores.launcher), cores.quota);
  return std::clamp(shared / std::max(ranks_on_host, 1), 1, cores.own);
}

}  // namespace muon::cpu

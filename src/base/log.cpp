#include "src/base/log.hpp"

#include <cstdio>

#include "src/base/environment.hpp"

namespace muon {
namespace {

int32_t printed_level() {
  const std::string setting = environment("MUON_LOG");
  if (setting.empty() || setting == "0" || setting == "off") return 0;
  if (setting == "warning") return MUON_LOG_WARNING;
  return setting == "debug" ? MUON_LOG_DEBUG : MUON_LOG_INFO;
}

}  // namespace

Log::Log(muon_log_fn callback, void* user)
    : callback_(callback), user_(user), printed_(printed_level()) {}

void Log::emit(int32_t level, const std::string& line) const {
  try {
    if (callback_ != nullptr) callback_(user_, level, line.c_str());
  } catch (...) {  // NOLINT(bugprone-empty-catch): a lost line must not fail a step on one rank.
  }
  if (level <= printed_) static_cast<void>(std::fprintf(stderr, "meshmuon: %s\n", line.c_str()));
}

}  // namespace muon

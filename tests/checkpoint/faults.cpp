#include "tests/checkpoint/faults.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <mutex>

namespace muon::test {
namespace {

struct Watch {
  std::mutex mutex;
  bool active = false;
  Fault fault = Fault::kNone;
  size_t at = 0;
  std::vector<SystemCall> calls;
};

Watch& watch() {
  static auto* const instance = new Watch;  // Never destroyed: calls come during exit too.
  return *instance;
}

std::string name_of(int descriptor) {
  std::array<char, 4096> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  return ::readlink(link.c_str(), path.data(), path.size() - 1) > 0 ? path.data() : "";
}

// Makes the call `real(bytes)`, or spoils it.
template <typename Real>
ssize_t intercept(const std::string& name, const std::string& path, size_t bytes, Real real) {
  Watch& state = watch();
  const std::scoped_lock lock(state.mutex);
  if (!state.active) return real(bytes);
  const size_t index = state.calls.size();
  state.calls.push_back({name, path.substr(path.rfind('/') + 1), static_cast<int64_t>(bytes)});

  if (state.fault == Fault::kRestless) {
    thread_local bool interrupted = false;
    const bool can_wait = bytes > 0 || name == "fsync" || name == "open" || name == "create";
    interrupted = can_wait && !interrupted;
    errno = EINTR;
    return interrupted ? -1 : real(std::min<size_t>(bytes, 37));
  }
  const bool needs_space =
      name == "write" || name == "create" || name == "mkdir" || name == "rename" || name == "fsync";
  const bool hit = state.fault == Fault::kFullDisk
                       ? index >= state.at && needs_space
                       : state.fault != Fault::kNone && index == state.at;
  if (!hit) return real(bytes);
  if (name == "close" || (name == "write" && index == state.at)) real(bytes / 2);
  if (state.fault == Fault::kKill) ::raise(SIGKILL);
  errno = state.fault == Fault::kFullDisk ? ENOSPC : EIO;
  return -1;
}

}  // namespace

Faults::Faults(Fault fault, int at) {
  const std::scoped_lock lock(watch().mutex);
  watch().active = true;
  watch().fault = fault;
  watch().at = at;
  watch().calls.clear();
}

Faults::~Faults() {
  const std::scoped_lock lock(watch().mutex);
  watch().active = false;
}

std::vector<SystemCall> Faults::calls() {
  const std::scoped_lock lock(watch().mutex);
  return watch().calls;
}

int64_t Faults::bytes_read() {
  int64_t total = 0;
  for (const SystemCall& call : calls()) total += call.name == "read" ? call.bytes : 0;
  return total;
}

extern "C" {

int __real_close(int descriptor);
int __real_mkdir(const char* path, mode_t mode);
int __real_openat(int folder, const char* name, int flags, ...);
ssize_t __real_pread(int descriptor, void* data, size_t bytes, off_t offset);
int __real_renameat(int from_folder, const char* from, int to_folder, const char* to);
int __real_unlinkat(int folder, const char* name, int flags);
ssize_t __real_write(int descriptor, const void* data, size_t bytes);

int __wrap_close(int descriptor) {
  return intercept("close", name_of(descriptor), 0,
                   [&](size_t) { return __real_close(descriptor); });
}

int __wrap_fsync(int descriptor) {
  return intercept("fsync", name_of(descriptor), 0, [](size_t) { return 0; });
}

int __wrap_mkdir(const char* path, mode_t mode) {
  return intercept("mkdir", path, 0, [&](size_t) { return __real_mkdir(path, mode); });
}

int __wrap_openat(int folder, const char* name, int flags, ...) {
  return intercept((flags & O_CREAT) != 0 ? "create" : "open", name, 0,
                   [&](size_t) { return __real_openat(folder, name, flags, 0666); });
}

ssize_t __wrap_pread(int descriptor, void* data, size_t bytes, off_t offset) {
  return intercept("read", name_of(descriptor), bytes,
                   [&](size_t count) { return __real_pread(descriptor, data, count, offset); });
}

int __wrap_renameat(int from_folder, const char* from, int to_folder, const char* to) {
  return intercept("rename", from, 0,
                   [&](size_t) { return __real_renameat(from_folder, from, to_folder, to); });
}

int __wrap_unlinkat(int folder, const char* name, int flags) {
  return intercept("unlink", name, 0, [&](size_t) { return __real_unlinkat(folder, name, flags); });
}

ssize_t __wrap_write(int descriptor, const void* data, size_t bytes) {
  return intercept("write", name_of(descriptor), bytes,
                   [&](size_t count) { return __real_write(descriptor, data, count); });
}

}  // extern "C"

}  // namespace muon::test

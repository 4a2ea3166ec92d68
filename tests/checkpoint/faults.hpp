// Watches and spoils the system calls that the checkpoint code makes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace muon::test {

enum class Fault {
  kNone,
  kOnce,      // The chosen call fails with EIO.
  kFullDisk,  // From the chosen call on, all that needs space fails; a write stores half first.
  kKill,      // The process dies at the chosen call; a write stores half first.
  kRestless,  // Every call that can be is interrupted once, and moves only a few bytes.
};

struct SystemCall {
  std::string name;
  std::string file;  // The last component of its path.
  int64_t bytes = 0;
};

// Active while it lives. Calls are counted from 0, over all threads. `fsync` is recorded and not
// made, since no test can cut the power.
class Faults {
 public:
  explicit Faults(Fault fault = Fault::kNone, int at = 0);
  Faults(const Faults&) = delete;
  Faults& operator=(const Faults&) = delete;
  ~Faults();

  [[nodiscard]] static std::vector<SystemCall> calls();
  [[nodiscard]] static int64_t bytes_read();
};

}  // namespace muon::test

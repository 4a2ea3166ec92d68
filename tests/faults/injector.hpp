// Makes the Nth use of a resource fail, from outside the library. The program that links this has
// its operator new and pthread_create replaced, and the linker puts a wrapper around the CPU
// device.
#pragma once

#include <cstdint>

namespace muon::test {

enum class Resource : uint8_t { kHostMemory, kThread, kDeviceCall, kTransfer };

// Use number `nth`, counted from 0 over all threads, fails; if `persistent`, so do all later ones.
void arm(Resource resource, int64_t nth, bool persistent);
// Returns whether a use has failed.
bool disarm();
// Counts a use, and says whether it is to fail.
bool use_fails(Resource resource);

// What has been taken and not given back.
struct Holdings {
  int64_t bytes = 0;
  int64_t device_blocks = 0;
  int64_t threads = 0;
  int64_t files = 0;
};

Holdings holdings();
// From operator new, whether or not it was given back.
int64_t bytes_ever_requested();

}  // namespace muon::test

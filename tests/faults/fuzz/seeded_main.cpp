// Runs the fuzzer on seeded random bytes, with any compiler: api_fuzzer COUNT [FIRST_SEED]. The
// seeds go to standard output, so the last one printed reproduces a finding.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "tests/faults/fuzz/api_fuzzer.hpp"

int main(int argc, char** argv) {
  constexpr size_t kInputBytes = 700;
  if (argc < 2) return EXIT_FAILURE;
  const int count = std::stoi(argv[1]);
  const int first = argc > 2 ? std::stoi(argv[2]) : 0;
  std::vector<uint8_t> bytes(kInputBytes);
  for (int seed = first; seed < first + count; ++seed) {
    std::printf("%d ", seed);
    std::fflush(stdout);
    std::mt19937 random(seed);
    for (uint8_t& byte : bytes) byte = random();
    LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
  }
  // A run in which nearly everything is refused has tested little.
  const int64_t steps = muon::fuzz::steps_that_succeeded();
  std::printf("\n%s steps succeeded\n", std::to_string(steps).c_str());
  return steps >= count / 2 ? EXIT_SUCCESS : EXIT_FAILURE;
}

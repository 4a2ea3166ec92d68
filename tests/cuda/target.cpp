// Chooses the conformance suite's back end from the environment:
//   MUON_TEST_RANKS      threads (the default), nccl, or pair
//   MUON_TEST_RANK       with pair: 0 or 1
//   MUON_TEST_FOLDER     with pair: an empty folder that both processes see
//   MUON_TEST_SCENARIOS  how many random scenarios to run
//   MUON_TEST_FULL_SIZE  1 to include the largest matrices
#include "tests/conformance/target.hpp"

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "tests/cuda/backend.hpp"

namespace muon::test {
namespace {

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::unique_ptr<Backend> choose_backend() {
  const std::string ranks = setting("MUON_TEST_RANKS", "threads");
  if (ranks == "threads") return std::make_unique<GpuBackend>();
  if (ranks == "nccl") return std::make_unique<NcclBackend>();
  if (ranks != "pair") throw std::runtime_error("MUON_TEST_RANKS is " + ranks);
  return std::make_unique<PairBackend>(std::stoi(setting("MUON_TEST_RANK", "")),
                                       setting("MUON_TEST_FOLDER", "."));
}

}  // namespace

Target target() {
  static const std::unique_ptr<Backend> backend = choose_backend();
  return {.backend = *backend,
          .random_scenarios = std::stoi(setting("MUON_TEST_SCENARIOS", "20")),
          .full_size = setting("MUON_TEST_FULL_SIZE", "0") == "1"};
}

}  // namespace muon::test

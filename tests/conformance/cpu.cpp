#include "tests/conformance/target.hpp"

namespace muon::test {

Target target() {
  static Backend threads;
  return {.backend = threads, .random_scenarios = 500};
}

}  // namespace muon::test

#include "tests/conformance/target.hpp"
#include "tests/support/generator.hpp"

namespace muon::test {

Target target() {
  static Backend threads;
  return {.backend = threads, .random_scenarios = static_cast<int>(series_length(500))};
}

}  // namespace muon::test

// The parameters that a benchmark steps.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace bench {

// A matrix, or with three dimensions a stack of experts.
struct Parameter {
  std::string name;
  std::vector<int64_t> shape;
};

// `workload` is as in kUsage. With `layers` 0 it has its own number of them.
std::vector<Parameter> parameters_of(const std::string& workload, int64_t layers);

}  // namespace bench

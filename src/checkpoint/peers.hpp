// The little communication that saving and loading need.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace muon::checkpoint {

struct Peers {
  int32_t rank = 0;
  // Gives every rank's bytes, in rank order. Collective.
  std::function<std::vector<std::string>(const std::string&)> all_gather;

  // Runs `phase` and gives what it returned on each rank. If it threw anywhere, every rank throws
  // the error of the first such rank. Collective.
  std::vector<std::string> together(const std::function<std::string()>& phase) const;
};

}  // namespace muon::checkpoint

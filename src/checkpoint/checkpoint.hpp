// Saving and loading. docs/checkpoints.md gives the format and the order of the writes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "src/base/log.hpp"
#include "src/checkpoint/peers.hpp"
#include "src/checkpoint/transfer.hpp"

namespace muon::checkpoint {

// One of a parameter's tensors, on this rank.
struct HeldTensor {
  std::string role;  // Its name in the files.
  Dtype dtype = Dtype::kF32;
  std::vector<StridedData> blocks;  // One for each of the parameter's boxes.
  bool optional = false;            // A load fills it with zeros if it was not saved.
};

// All ranks list the same parameters with the same roles, even those that they hold nothing of.
struct HeldParam {
  std::string name;
  Shape shape;
  std::string algorithm;
  int64_t steps = 0;
  std::vector<Box> boxes;         // What this rank holds. None is empty.
  std::vector<int32_t> replicas;  // Ascending: the ranks with these same boxes, this one too.
  std::vector<HeldTensor> tensors;
};

struct Call {
  std::string path;
  std::vector<HeldParam> params;
  DeviceCopy device_copy;
  Log log;
};

// Both are collective, and an error on any rank is thrown on all.
void save(const Call& call, const Peers& peers);
// Gives each parameter's step count. No tensor changes until every rank has read and checked all
// that it needs.
std::vector<int64_t> load(const Call& call, const Peers& peers);

}  // namespace muon::checkpoint

// Runs muon_orthogonalize() on a device, and keeps the plans of recent calls.
#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "src/runtime/staging.hpp"
#include "src/schedule/batch_schedule.hpp"

namespace muon {

// Thread-safe. It starts nothing until it is used.
class Orthogonalizer {
 public:
  Orthogonalizer(Device& device, const Profile& profile) : device_(device), profile_(profile) {}

  void run(const BatchShape& batch, TensorRef input, TensorRef output, void* stream, bool blocking);

 private:
  std::shared_ptr<Executable> executable_for(const BatchShape& batch);

  Device& device_;
  Profile profile_;
  std::mutex mutex_;
  std::shared_ptr<Failure> failure_;
  std::unique_ptr<Executor> executor_;
  Staging staging_;
  std::vector<std::pair<BatchShape, std::shared_ptr<Executable>>> recent_;  // The oldest first.
};

}  // namespace muon

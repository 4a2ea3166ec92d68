// Unshards and reductions. They have a queue and a channel of their own, so that they can run while
// a step is being handed its buckets.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "src/runtime/staging.hpp"
#include "src/runtime/tensor.hpp"
#include "src/schedule/collective_schedule.hpp"

namespace muon {

class Collectives {
 public:
  // One kind of call on one bucket, over one mesh.
  struct Call {
    int32_t bucket = 0;
    std::vector<Gathering> gatherings;
    CollectiveShape shape;
    std::shared_ptr<Executable> executable;
  };

  Collectives(Device& device, std::shared_ptr<Channel> channel, const QueueOptions& options,
              std::shared_ptr<const Plan> plan, int32_t rank);

  // `grid` is null for each parameter's own mesh.
  Call& call_of(int32_t bucket, bool reduce, const Grid* grid);

  // `tensors` is by position in the bucket. If it is empty this rank refuses the call, over the
  // parameter `culprit` or over none in particular.
  std::shared_ptr<Run> start(Call& call, bool mean, Dtype wire, std::span<const TensorSet> tensors,
                             int32_t culprit, void* stream);

  // Throws if a finished call's votes, which are its result, hold a refusal or a mismatch.
  static void check_votes(const Plan& plan, const Bucket& bucket,
                          std::span<const std::byte> result);

  Executor& executor() { return executor_; }

 private:
  void load(Call& call, const CollectiveShape& shape, size_t table_bytes, size_t votes_bytes);

  Device& device_;
  std::shared_ptr<const Plan> plan_;
  int32_t rank_;
  Executor executor_;
  Staging staging_;
  std::map<std::tuple<int32_t, bool, uint64_t>, Call> calls_;
};

}  // namespace muon

#include "src/runtime/orthogonalizer.hpp"

#include <algorithm>
#include <array>

namespace muon {
namespace {

// More than the distinct shapes of a large model.
constexpr size_t kPlansKept = 64;

}  // namespace

std::shared_ptr<Executable> Orthogonalizer::executable_for(const BatchShape& batch) {
  const auto known =
      std::ranges::find_if(recent_, [&](const auto& entry) { return entry.first == batch; });
  if (known != recent_.end()) return known->second;

  Schedule schedule = make_batch_schedule(profile_, batch);
  staging_.reserve(device_, Space::kArguments, 2 * sizeof(TensorRef));
  if (staging_.reserve(device_, Space::kWorkspace, schedule.workspace_bytes)) recent_.clear();
  auto executable = std::make_shared<Executable>(std::move(schedule), staging_.blocks());
  executor_->prepare(*executable);
  if (recent_.size() == kPlansKept) recent_.erase(recent_.begin());
  recent_.emplace_back(batch, executable);
  return executable;
}

void Orthogonalizer::run(const BatchShape& batch, TensorRef input, TensorRef output, void* stream,
                         bool blocking) {
  const std::scoped_lock lock(mutex_);
  // Calls share no state, so one that failed does not doom the next.
  if (!executor_ || failure_->raised()) {
    recent_.clear();
    executor_.reset();
    failure_ = std::make_shared<Failure>();
    executor_ = std::make_unique<Executor>(device_, nullptr, QueueOptions{failure_, true});
  }
  if (executor_->capturing(stream)) {
    fail(MUON_ERROR_INVALID_STATE, "muon_orthogonalize cannot be captured in a CUDA graph");
  }
  const std::array table = {input, output};
  const Launch launch{.arguments = std::as_bytes(std::span(table)), .stream = stream};
  const std::shared_ptr<Run> run = executor_->start(executable_for(batch), launch);
  executor_->advance(*run, launch);
  if (blocking) executor_->drain();
  failure_->rethrow();
}

}  // namespace muon

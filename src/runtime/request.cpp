#include "src/runtime/request.hpp"

namespace muon {

void Request::begin(const RequestOptions& options, const Reader& read) {
  optimizer_->check_usable();
  bucket_ = options.bucket;
  fail_on_error([&] { optimizer_->collectives(); });
  Collectives& collectives = optimizer_->collectives();
  if (collectives.executor().capturing(options.stream)) {
    fail(MUON_ERROR_INVALID_STATE, "a bucket's collectives cannot be captured in a CUDA graph");
  }
  Collectives::Call& call = collectives.call_of(options.bucket, options.reduce, options.grid);

  std::vector<TensorSet> tensors;
  refusal_.attempt([&] { tensors = read(call, refusal_.param); });
  if (refusal_.error && plan_->num_ranks() == 1) throw Error(*refusal_.error);
  fail_on_error([&] {
    run_ = collectives.start(call, options.mean, options.wire, tensors, refusal_.param,
                             options.stream);
  });
}

void Request::conclude(std::span<const std::byte> result, std::span<const Span> /*spans*/) {
  Collectives::check_votes(*plan_, plan_->buckets[bucket_], result);
}

}  // namespace muon

// One unshard or reduction in flight.
#pragma once

#include <functional>
#include <vector>

#include "src/runtime/flight.hpp"

namespace muon {

struct RequestOptions {
  int32_t bucket = 0;
  bool reduce = false;
  bool mean = false;
  Dtype wire = Dtype::kF32;
  const Grid* grid = nullptr;
  void* stream = nullptr;
};

class Request : public Flight {
 public:
  // Checks the caller's tensors against the call, and names in `culprit` what it throws for.
  using Reader =
      std::function<std::vector<TensorSet>(const Collectives::Call& call, int32_t& culprit)>;

  using Flight::Flight;

  // The caller holds the optimizer's mutex.
  void begin(const RequestOptions& options, const Reader& read);

 private:
  void conclude(std::span<const std::byte> result, std::span<const Span> spans) override;

  int32_t bucket_ = 0;
};

}  // namespace muon

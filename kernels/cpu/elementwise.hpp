// The formulas of kernels/common, applied to one block of a route.
#pragma once

#include "kernels/common/forecast.hpp"
#include "kernels/common/lines.hpp"
#include "kernels/cpu/isa.hpp"
#include "kernels/cpu/tiling.hpp"

namespace muon::cpu {

// All that a step knows about one route.
struct RouteStep {
  const Route& route;
  const Binding& binding;
  Decision decision;
  TensorRef workspace;  // In the wire type.
};

Findings scan(const Kernels& kernels, const RouteStep& step, const Forecast& forecast,
              const BlockPlace& place);
void pack(const RouteStep& step, const BlockPlace& place);
// These two return whether a result is_dropped().
bool unpack(const RouteStep& step, const Change& change, const BlockPlace& place);
bool elementwise(const RouteStep& step, const Change& change, const BlockPlace& place);
ExactSum sum_quotients(const RouteStep& step, const SumUnits& units, const BlockPlace& place);
void copy_scaled(const Block& source, const Block& target, float scale);

}  // namespace muon::cpu

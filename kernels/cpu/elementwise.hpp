// The formulas of kernels/common/update.hpp, applied to one block of a route.
#pragma once

#include "kernels/common/rule.hpp"
#include "kernels/common/update.hpp"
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

double sum_squares(const Kernels& kernels, const Block& block);
void pack(const RouteStep& step, const Site& site);
void unpack(const RouteStep& step, const Change& change, const Site& site);
void adamw(const RouteStep& step, const Change& change, const Site& site);
void copy_scaled(const Block& source, const Block& target, float scale);

}  // namespace muon::cpu

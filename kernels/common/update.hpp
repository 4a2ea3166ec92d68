// The per-element formulas of both optimizers. Compile them without contraction into fused
// multiply-adds, so that an element's bits don't depend on whether it falls in a vector or a tail.
#pragma once

#include <cmath>

#include "kernels/common/rule.hpp"

namespace muon {

// The weight to compute with: the master, unless it no longer rounds to the stored weight.
MUON_HOST_DEVICE inline float current_weight(float weight, Dtype weight_dtype, float master) {
  return round_to(weight_dtype, master) == weight ? master : weight;
}

// The gradient after the loss scale, clipping and L2 decay. Without L2, `weight` need not be read.
MUON_HOST_DEVICE inline float effective_grad(const Decision& decision, float grad, float weight) {
  const float scaled = grad * decision.grad_factor;
  return decision.l2 == 0 ? scaled : scaled + decision.l2 * weight;
}

// Advances the momentum, and returns Newton-Schulz's input or AdamW's numerator.
MUON_HOST_DEVICE inline float advance_momentum(const Decision& decision, float grad,
                                               float& momentum) {
  momentum = decision.momentum_keep * momentum + decision.momentum_add * grad;
  return decision.direction_momentum * momentum + decision.direction_grad * grad;
}

// Advances both moments, and returns AdamW's direction.
MUON_HOST_DEVICE inline float advance_adamw(const Decision& decision, float grad, float& momentum,
                                            float& variance) {
  const float numerator = advance_momentum(decision, grad, momentum);
  variance = decision.variance_keep * variance + decision.variance_add * grad * grad;
  const float denominator = sqrtf(variance * decision.variance_correction) + decision.eps;
  return denominator == 0 ? 0 : numerator / denominator;
}

// A weight changes by `weight` times itself plus `direction` times the direction.
struct Change {
  float weight = 0;
  float direction = 0;
};

MUON_HOST_DEVICE inline double scale_of(const Rule& rule, double rows, double columns) {
  if (rule.algorithm == MUON_ALGORITHM_ADAMW) return 1;
  double square = 1;
  if (rule.scale == MUON_SCALE_SHAPE) square = fmax(1.0, rows / columns);
  if (rule.scale == MUON_SCALE_LONG_SIDE) square = fmax(rows, columns);
  if (rule.scale == MUON_SCALE_RATIO) square = rows / columns;
  return rule.scale_factor * sqrt(square);
}

// Folds the learning rate, the scale, the decay and QK-clip into two factors for a whole route.
MUON_HOST_DEVICE inline Change change_of(const Rule& rule, const Route& route,
                                         const float* logits) {
  const double scale =
      scale_of(rule, static_cast<double>(route.rows), static_cast<double>(route.columns));
  double shrink = rule.decay == MUON_DECAY_L2 ? 0 : rule.lr * rule.weight_decay;
  if (rule.decay == MUON_DECAY_DECOUPLED_SCALED) shrink *= scale;
  double clip = 1;
  if (route.logit >= 0 && rule.qk_threshold > 0) {
    const double logit = logits[route.logit];
    // An overflowed logit would zero the head, so it is treated as unseen.
    if (logit > rule.qk_threshold && is_finite(logit)) clip = rule.qk_threshold / logit;
    if (route.shares_clip) clip = sqrt(clip);
  }
  return {static_cast<float>((clip - 1) - clip * shrink),
          static_cast<float>(-clip * rule.lr * scale)};
}

// What to add to the weight, or to write to the update tensor. An absent weight counts as 0.
MUON_HOST_DEVICE inline float delta_of(const Change& change, float weight, float direction) {
  return change.weight * weight + change.direction * direction;
}

}  // namespace muon

#include "kernels/cpu/elementwise.hpp"

#include <algorithm>

#include "kernels/cpu/widest.hpp"

namespace muon::cpu {
namespace {

// Stands in for a tensor that is absent or need not be read.
alignas(64) constexpr float kZeros[kMaxBlockSize] = {};

void clear(const Block& block) {
  if (block.given()) scatter(kZeros, block.columns, block);
}

template <Dtype kWeightDtype>
void reconcile(const float* weight, const float* master, float* current, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    current[i] = current_weight(weight[i], kWeightDtype, master[i]);
  }
}

// The new weights if kInPlace, and otherwise the updates. Returns whether any is dropped.
template <bool kInPlace>
bool results(const Decision decision, const Change change, Dtype dtype, const float* current,
             const float* direction, float* target, int64_t count) {
  const float limit = overflow_of(dtype);
  uint32_t any = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float delta = delta_of(change, current[i], direction[i]);
    const float unchanged = kInPlace ? current[i] : 0;
    const float result = kInPlace ? unchanged + delta : delta;
    const bool dropped = is_dropped(decision, result, limit);
    any |= dropped ? ~0U : 0U;
    target[i] = dropped ? unchanged : result;
  }
  return any != 0;
}

// As results() in place, for a bf16 weight whose elements have these global indices.
bool results_at_random(const Decision decision, const Change change, const Walk& indices,
                       const BlockPlace& place, const float* current, const float* direction,
                       float* target) {
  const int64_t first = place.offset_in(indices);
  const int64_t column_step = indices.stride[kRouteDims - 1];
  uint32_t any = 0;
  for (int64_t row = 0; row < place.rows; ++row) {
    const int64_t row_start = first + row * indices.stride[place.across];
    for (int64_t column = 0; column < place.columns; ++column) {
      const int64_t i = row * place.columns + column;
      const float result =
          rounded_at_random(current[i] + delta_of(change, current[i], direction[i]),
                            decision.rounding_key, row_start + column * column_step);
      const bool dropped = is_dropped(decision, result, overflow_of(Dtype::kBf16));
      any |= dropped ? ~0U : 0U;
      target[i] = dropped ? current[i] : result;
    }
  }
  return any != 0;
}

// A block of the weight, with its master if it has one.
class Weights {
 public:
  // NOLINTNEXTLINE(*-member-init): `current_` is written before it is read.
  Weights(const RouteStep& step, const BlockPlace& place)
      : binding_(step.binding),
        count_(place.size()),
        master_block_(place.in(binding_.master, step.route.state)),
        weight_(place.in(binding_.weight, step.route.weight)) {}

  const float* read() {
    if (binding_.weight.data == nullptr) return kZeros;
    const float* weight = weight_.read();
    if (!master_block_.given()) return weight;
    Staged staged(master_block_);
    const float* master = staged.read();
    if (binding_.weight.dtype == Dtype::kBf16) {
      reconcile<Dtype::kBf16>(weight, master, current_, count_);
    } else if (binding_.weight.dtype == Dtype::kF16) {
      reconcile<Dtype::kF16>(weight, master, current_, count_);
    } else {
      reconcile<Dtype::kF32>(weight, master, current_, count_);
    }
    return current_;
  }

  // `current` is what read() gave.
  bool add(const RouteStep& step, const BlockPlace& place, const Change& change,
           const float* current, const float* direction) {
    const Decision& decision = step.decision;
    float* weight = weight_.floats();
    const bool dropped = decision.stochastic
                             ? results_at_random(decision, change, step.route.index, place, current,
                                                 direction, weight)
                             : results<true>(decision, change, binding_.weight.dtype, current,
                                             direction, weight, count_);
    weight_.write();
    if (master_block_.given()) scatter(weight, master_block_.columns, master_block_);
    return dropped;
  }

 private:
  const Binding& binding_;
  int64_t count_;
  Block master_block_;
  Staged weight_;
  alignas(64) float current_[kMaxBlockSize];
};

bool apply(const RouteStep& step, const BlockPlace& place, const Change& change, Weights& weights,
           const float* current, const float* direction) {
  const TensorRef& update = step.binding.update;
  if (update.data == nullptr) return weights.add(step, place, change, current, direction);
  Staged staged(place.in(update, step.route.update));
  const bool dropped = results<false>(step.decision, change, update.dtype, current, direction,
                                      staged.floats(), place.size());
  staged.write();
  return dropped;
}

// Whether the parameter is left as it is, in which case this does all that has to be done.
bool leaves_alone(const RouteStep& step, const BlockPlace& place) {
  if (step.decision.action == Action::kSkip)
    clear(place.in(step.binding.update, step.route.update));
  return step.decision.action != Action::kUpdate;
}

void advance(const Decision decision, const float* grad, const float* weight,
             float* __restrict momentum, float* __restrict direction, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float effective = effective_grad(decision, grad[i], weight[i]);
    direction[i] = advance_momentum(decision, effective, momentum[i]);
  }
}

template <Formula kFormula>
void advance(const Decision decision, const float* grad, const float* weight,
             float* __restrict momentum, float* __restrict variance, float* __restrict direction,
             int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float effective = effective_grad(decision, grad[i], weight[i]);
    direction[i] = advance_element<kFormula>(decision, effective, momentum[i], variance[i]);
  }
}

template <Formula kFormula>
uint32_t foresee_all(const Forecast forecast, const float* grad, const float* weight,
                     const float* momentum, const float* variance, float* __restrict input,
                     int64_t count) {
  uint32_t overflows = 0;
  for (int64_t i = 0; i < count; ++i) {
    overflows |=
        foresee<kFormula>(forecast, grad[i], weight[i], momentum[i], variance[i], input[i]);
  }
  return overflows;
}

void adapt(const Decision decision, const float* results, float* __restrict variance,
           float* __restrict direction, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    direction[i] = adapt_element(decision, results[i], variance[i]);
}

// Most blocks have no chosen element, and their momentum is then not even read.
void decay_slices(const RouteStep& step, const BlockPlace& place, const float* results) {
  const Decision decision = step.decision;
  const int64_t count = place.size();
  uint32_t any = 0;
  for (int64_t i = 0; i < count; ++i) any |= is_chosen(results[i]) ? ~0U : 0U;
  if (any == 0) return;
  Staged staged(place.in(step.binding.momentum, step.route.state));
  float* momentum = staged.read();
  for (int64_t i = 0; i < count; ++i)
    momentum[i] = after_slicing(decision, results[i], momentum[i]);
  staged.write();
}

int32_t count_coarse(const Forecast forecast, const float* weight, int64_t count) {
  int32_t coarse = 0;
  for (int64_t i = 0; i < count; ++i) coarse += is_coarse(forecast, weight[i]) ? 1 : 0;
  return coarse;
}

}  // namespace

Findings scan(const Kernels& kernels, const RouteStep& step, const Forecast& forecast,
              const BlockPlace& place) {
  return in_widest_vectors([&] {
    const int64_t count = place.size();
    Staged staged_grad(place.in(step.binding.grad, step.route.grad));
    Staged momentum(place.in(step.binding.momentum, step.route.state));
    Staged variance(place.in(step.binding.variance, step.route.state));
    Weights weights(step, place);
    const bool has_variance = step.binding.variance.data != nullptr;
    const float* grad = staged_grad.read();
    const float* weight = forecast.reads_weight ? weights.read() : kZeros;
    alignas(64) float input[kMaxBlockSize];

    Findings found;
    found.overflows = with_formula(forecast.decision.traits.formula, [&](auto formula) {
      return foresee_all<formula()>(forecast, grad, weight, momentum.read(),
                                    has_variance ? variance.read() : kZeros, input, count);
    });
    found.squares = kernels.dot(grad, grad, count);
    if (forecast.adaptive) found.input_squares = kernels.dot(input, input, count);
    if (forecast.coarse < INFINITY) found.coarse = count_coarse(forecast, weight, count);
    return found;
  });
}

void pack(const RouteStep& step, const BlockPlace& place) {
  in_widest_vectors([&] {
    const Route& route = step.route;
    const Block buffer = route.buffered ? place.in(step.workspace, route.buffer) : Block{};
    if (step.decision.action != Action::kUpdate) {
      clear(buffer);
      return;
    }
    Staged grad(place.in(step.binding.grad, route.grad));
    Staged momentum(place.in(step.binding.momentum, route.state));
    Staged direction(buffer);
    Weights weights(step, place);
    advance(step.decision, grad.read(), step.decision.l2 != 0 ? weights.read() : kZeros,
            momentum.read(), direction.floats(), place.size());
    momentum.write();
    if (route.buffered) direction.write();
  });
}

bool unpack(const RouteStep& step, const Change& change, const BlockPlace& place) {
  return in_widest_vectors([&] {
    if (leaves_alone(step, place)) return false;
    Staged buffer(place.in(step.workspace, step.route.buffer));
    const float* direction = buffer.read();
    if (step.decision.traits.slicing != Slicing::kNone) decay_slices(step, place, direction);
    alignas(64) float quotients[kMaxBlockSize];
    if (step.decision.traits.adaptation == Adaptation::kPerElement) {
      Staged variance(place.in(step.binding.variance, step.route.state));
      adapt(step.decision, direction, variance.read(), quotients, place.size());
      variance.write();
      direction = quotients;
    }
    Weights weights(step, place);
    return apply(step, place, change, weights, weights.read(), direction);
  });
}

ExactSum sum_quotients(const RouteStep& step, const SumUnits& units, const BlockPlace& place) {
  return in_widest_vectors([&] {
    Staged buffer(place.in(step.workspace, step.route.buffer));
    alignas(64) float variance[kMaxBlockSize];
    alignas(64) float quotients[kMaxBlockSize];
    gather(place.in(step.binding.variance, step.route.state), variance, place.columns);
    adapt(step.decision, buffer.read(), variance, quotients, place.size());
    ExactSum sum;
    for (int64_t i = 0; i < place.size(); ++i) sum = combine(sum, square_of(units, quotients[i]));
    return sum;
  });
}

bool elementwise(const RouteStep& step, const Change& change, const BlockPlace& place) {
  return in_widest_vectors([&] {
    if (leaves_alone(step, place)) return false;
    Staged grad(place.in(step.binding.grad, step.route.grad));
    Staged momentum(place.in(step.binding.momentum, step.route.state));
    Staged variance(place.in(step.binding.variance, step.route.state));
    Weights weights(step, place);
    const float* current = weights.read();
    alignas(64) float direction[kMaxBlockSize];
    const bool has_variance = step.binding.variance.data != nullptr;
    float* variances = has_variance ? variance.read() : variance.floats();
    if (!has_variance) std::fill_n(variances, place.size(), 0.0F);
    with_formula(step.decision.traits.formula, [&](auto formula) {
      advance<formula()>(step.decision, grad.read(), current, momentum.read(), variances, direction,
                         place.size());
    });
    momentum.write();
    if (has_variance) variance.write();
    return apply(step, place, change, weights, current, direction);
  });
}

void copy_scaled(const Block& source, const Block& target, float scale) {
  Staged from(source);
  Staged to(target);
  const float* values = from.read();
  std::transform(values, values + source.size(), to.floats(),
                 [scale](float value) { return scale * value; });
  to.write();
}

}  // namespace muon::cpu

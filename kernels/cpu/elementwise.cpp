#include "kernels/cpu/elementwise.hpp"

#include <algorithm>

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

// A block of the weight, with its master if it has one.
class Weights {
 public:
  // NOLINTNEXTLINE(*-member-init): `current_` is written before it is read.
  Weights(const RouteStep& step, const Site& site)
      : binding_(step.binding),
        count_(site.size()),
        master_block_(site.in(binding_.master, step.route.state)),
        weight_(site.in(binding_.weight, step.route.weight)) {}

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
  void add(const Change change, const float* current, const float* direction) {
    float* weight = weight_.floats();
    for (int64_t i = 0; i < count_; ++i) {
      weight[i] = current[i] + delta_of(change, current[i], direction[i]);
    }
    weight_.write();
    if (master_block_.given()) scatter(weight, master_block_.columns, master_block_);
  }

 private:
  const Binding& binding_;
  int64_t count_;
  Block master_block_;
  Staged weight_;
  alignas(64) float current_[kMaxBlockSize];
};

void apply(const RouteStep& step, const Site& site, const Change change, Weights& weights,
           const float* current, const float* direction) {
  if (step.binding.update.data == nullptr) {
    weights.add(change, current, direction);
    return;
  }
  Staged staged(site.in(step.binding.update, step.route.update));
  float* update = staged.floats();
  const int64_t count = site.size();
  for (int64_t i = 0; i < count; ++i) update[i] = delta_of(change, current[i], direction[i]);
  staged.write();
}

// Whether the parameter is left as it is, in which case this does all that has to be done.
bool passes_over(const RouteStep& step, const Site& site) {
  if (step.decision.action == Action::kSkip) clear(site.in(step.binding.update, step.route.update));
  return step.decision.action != Action::kUpdate;
}

void advance(const Decision decision, const float* grad, const float* weight,
             float* __restrict momentum, float* __restrict direction, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float effective = effective_grad(decision, grad[i], weight[i]);
    direction[i] = advance_momentum(decision, effective, momentum[i]);
  }
}

void advance(const Decision decision, const float* grad, const float* weight,
             float* __restrict momentum, float* __restrict variance, float* __restrict direction,
             int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float effective = effective_grad(decision, grad[i], weight[i]);
    direction[i] = advance_adamw(decision, effective, momentum[i], variance[i]);
  }
}

}  // namespace

double sum_squares(const Kernels& kernels, const Block& block) {
  Staged staged(block);
  const float* values = staged.read();
  return kernels.dot(values, values, block.size());
}

void pack(const RouteStep& step, const Site& site) {
  const Route& route = step.route;
  const Block buffer = route.buffered ? site.in(step.workspace, route.buffer) : Block{};
  if (step.decision.action != Action::kUpdate) {
    clear(buffer);
    return;
  }
  Staged grad(site.in(step.binding.grad, route.grad));
  Staged momentum(site.in(step.binding.momentum, route.state));
  Staged direction(buffer);
  Weights weights(step, site);
  advance(step.decision, grad.read(), step.decision.l2 != 0 ? weights.read() : kZeros,
          momentum.read(), direction.floats(), site.size());
  momentum.write();
  if (route.buffered) direction.write();
}

void unpack(const RouteStep& step, const Change& change, const Site& site) {
  if (passes_over(step, site)) return;
  Staged direction(site.in(step.workspace, step.route.buffer));
  Weights weights(step, site);
  apply(step, site, change, weights, weights.read(), direction.read());
}

void adamw(const RouteStep& step, const Change& change, const Site& site) {
  if (passes_over(step, site)) return;
  Staged grad(site.in(step.binding.grad, step.route.grad));
  Staged momentum(site.in(step.binding.momentum, step.route.state));
  Staged variance(site.in(step.binding.variance, step.route.state));
  Weights weights(step, site);
  const float* current = weights.read();
  alignas(64) float direction[kMaxBlockSize];
  advance(step.decision, grad.read(), current, momentum.read(), variance.read(), direction,
          site.size());
  momentum.write();
  variance.write();
  apply(step, site, change, weights, current, direction);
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

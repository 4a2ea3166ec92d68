#include "src/devices/cpu/cpu_kernel.hpp"

#include <algorithm>
#include <atomic>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/common/guard.hpp"
#include "kernels/cpu/elementwise.hpp"
#include "kernels/cpu/program.hpp"
#include "src/devices/cpu/line_kernels.hpp"
#include "src/plan/profile.hpp"

namespace muon::cpu {
namespace {

static_assert(kCpuProfile.padding % kSide == 0 && kCpuProfile.widens);
static_assert(lane_of(kCpuProfile, Dtype::kF32, 1, 1).sums_bytes >= kMaxPartialSums * 8);

// The blocks of an operation's routes, in tasks that depend on the routes alone.
class RouteSpans {
 public:
  struct RouteSpan {
    size_t route;
    int64_t begin;
    int64_t end;
  };

  template <typename AnyRoute, typename TilingOf>
  RouteSpans(const std::vector<AnyRoute>& routes, const TilingOf& tiling_of) {
    int64_t elements = 0;
    for (size_t route = 0; route < routes.size(); ++route) {
      const Tiling& tiling = tilings_.emplace_back(tiling_of(routes[route]));
      const int64_t length = kTaskElements / tiling.block_size();
      for (int64_t begin = 0; begin < tiling.num_blocks(); begin += length) {
        spans_.push_back({route, begin, std::min(begin + length, tiling.num_blocks())});
      }
      elements += elements_of(routes[route]);
    }
    seats_ = ceil_div(elements, kTaskElements);
  }

  [[nodiscard]] const std::vector<RouteSpan>& all() const { return spans_; }

  template <typename Visit>
  void for_each(Parallel& parallel, const Visit& visit) const {
    parallel.for_each(std::ssize(spans_), seats_,
                      [&](int64_t index, int64_t /*seat*/) { visit(spans_[index], index); });
  }

  template <typename Visit>
  void for_each_place(const RouteSpan& span, const Visit& visit) const {
    for (int64_t block = span.begin; block < span.end; ++block) {
      visit(tilings_[span.route].place_of(block));
    }
  }

 private:
  std::vector<Tiling> tilings_;
  std::vector<RouteSpan> spans_;
  int64_t seats_ = 1;
};

using RouteSpan = RouteSpans::RouteSpan;

class ScanKernel final : public CpuKernel {
 public:
  ScanKernel(Scan work, const Memory& memory)
      : work_(std::move(work)),
        memory_(memory),
        spans_(
            work_.routes,
            [](const Route& route) { return Tiling(route.extent, {&route.state, &route.grad}); }),
        findings_(spans_.all().size()) {}

  void run(const Kernels& kernels, Parallel& parallel) noexcept override {
    const Binding* bindings = memory_.at<Binding>(Space::kArguments);
    spans_.for_each(parallel, [&](const RouteSpan& span, int64_t index) {
      const Route& route = work_.routes[span.route];
      const RouteStep step{route, bindings[route.slot]};
      Findings found;
      if (step.binding.grad.data != nullptr) {
        const Forecast forecast =
            forecast_of(step.binding, memory_.at<int64_t>(Space::kCounts)[route.slot]);
        spans_.for_each_place(span, [&](const BlockPlace& place) {
          found = combine(found, scan(kernels, step, forecast, place));
        });
      }
      findings_[index] = found;
    });

    size_t index = 0;
    for (int32_t slot = work_.begin; slot < work_.end; ++slot) {
      Findings found;
      while (index < findings_.size() && work_.routes[spans_.all()[index].route].slot == slot) {
        found = combine(found, findings_[index++]);
      }
      const Binding& binding = bindings[slot];
      memory_.at<Vote>(Space::kVotes)[slot] = cast_vote(binding, found);
      for (int32_t head = 0; head < binding.num_logits; ++head) {
        memory_.at<float>(Space::kLogits)[binding.first_logit + head] =
            binding.logits == nullptr ? 0 : cast_logit(load_at<float>(binding.logits, head));
      }
    }
  }

 private:
  Scan work_;
  Memory memory_;
  RouteSpans spans_;
  std::vector<Findings> findings_;
};

class DecideKernel final : public CpuKernel {
 public:
  DecideKernel(const Decide& work, const Memory& memory) : work_(work), memory_(memory) {}

  void run(const Kernels& /*kernels*/, Parallel& /*parallel*/) noexcept override {
    const Binding* bindings = memory_.at<Binding>(Space::kArguments);
    const Vote* votes = memory_.at<Vote>(Space::kVotes);
    auto* outcomes = memory_.at<Outcome>(Space::kOutcomes);
    Tally tally;
    for (int32_t slot = work_.begin; slot < work_.end; ++slot) {
      outcomes[slot] = judge(votes[slot], bindings[slot], work_.num_ranks, outcomes[slot]);
      tally = combine(tally, tally_of(outcomes[slot]));
    }
    for (int32_t slot = work_.begin; slot < work_.end; ++slot) {
      memory_.at<Decision>(Space::kDecisions)[slot] =
          decide(bindings[slot], tally, outcomes[slot], memory_.at<int64_t>(Space::kCounts)[slot]);
    }
  }

 private:
  Decide work_;
  Memory memory_;
};

// Pack, Unpack and Elementwise.
template <typename Operation>
class UpdateKernel final : public CpuKernel {
 public:
  UpdateKernel(const Operation& work, const Memory& memory)
      : routes_(work.routes), memory_(memory), spans_(routes_, tiling_of) {
    if constexpr (!std::is_same_v<Operation, Elementwise>) {
      workspace_ = {memory.at(Space::kWorkspace), work.wire};
    }
  }

  void run(const Kernels& /*kernels*/, Parallel& parallel) noexcept override {
    spans_.for_each(parallel, [&](const RouteSpan& span, int64_t /*index*/) {
      const Route& route = routes_[span.route];
      const RouteStep step{route, memory_.at<Binding>(Space::kArguments)[route.slot],
                           memory_.at<Decision>(Space::kDecisions)[route.slot], workspace_};
      if constexpr (std::is_same_v<Operation, Pack>) {
        spans_.for_each_place(span, [&](const BlockPlace& place) { pack(step, place); });
      } else {
        const auto update = std::is_same_v<Operation, Unpack> ? unpack : elementwise;
        const Change change = change_for(step);
        spans_.for_each_place(span, [&](const BlockPlace& place) {
          if (!update(step, change, place)) return;
          std::atomic_ref(memory_.at<Outcome>(Space::kOutcomes)[route.slot].dropped).store(1);
        });
      }
    });
  }

 private:
  [[nodiscard]] Change change_for(const RouteStep& step) const {
    if (step.decision.action != Action::kUpdate) return {};
    const Rule& rule = step.binding.rule;
    const Change change = change_of(rule, step.route, memory_.at<float>(Space::kLogits));
    if (step.route.sum < 0) return change;
    return renormalized(change, rule, step.route,
                        memory_.at<ExactSum>(Space::kSums)[step.route.sum]);
  }

  static Tiling tiling_of(const Route& route) {
    return {route.extent, {&route.update, &route.state, &route.grad, &route.buffer}};
  }

  std::vector<Route> routes_;
  Memory memory_;
  RouteSpans spans_;
  TensorRef workspace_;
};

class QuotientKernel final : public CpuKernel {
 public:
  QuotientKernel(SumQuotients work, const Memory& memory)
      : work_(std::move(work)),
        memory_(memory),
        spans_(
            work_.routes,
            [](const Route& route) { return Tiling(route.extent, {&route.state, &route.buffer}); }),
        parts_(spans_.all().size()) {}

  void run(const Kernels& /*kernels*/, Parallel& parallel) noexcept override {
    spans_.for_each(parallel, [&](const RouteSpan& span, int64_t index) {
      const Route& route = work_.routes[span.route];
      const RouteStep step{route,
                           memory_.at<Binding>(Space::kArguments)[route.slot],
                           memory_.at<Decision>(Space::kDecisions)[route.slot],
                           {memory_.at(Space::kWorkspace), work_.wire}};
      ExactSum part;
      if (step.decision.action == Action::kUpdate) {
        const SumUnits units = units_of(step.binding.rule, route);
        spans_.for_each_place(span, [&](const BlockPlace& place) {
          part = combine(part, sum_quotients(step, units, place));
        });
      }
      parts_[index] = part;
    });
    auto* sums = memory_.at<ExactSum>(Space::kSums);
    std::fill(sums + work_.begin, sums + work_.end, ExactSum{});
    for (size_t index = 0; index < parts_.size(); ++index) {
      ExactSum& sum = sums[work_.routes[spans_.all()[index].route].sum];
      sum = combine(sum, parts_[index]);
    }
  }

 private:
  SumQuotients work_;
  Memory memory_;
  RouteSpans spans_;
  std::vector<ExactSum> parts_;
};

class CopyKernel final : public CpuKernel {
 public:
  CopyKernel(Copy work, const Memory& memory)
      : work_(std::move(work)), memory_(memory), spans_(work_.routes, [](const CopyRoute& route) {
          return Tiling(route.extent, {&route.source});
        }) {}

  void run(const Kernels& /*kernels*/, Parallel& parallel) noexcept override {
    if (work_.vetoable && is_veto(*memory_.at<Vote>(Space::kVotes), work_.num_ranks)) return;
    spans_.for_each(parallel, [&](const RouteSpan& span, int64_t /*index*/) {
      const CopyRoute& route = work_.routes[span.route];
      const TensorRef source = tensor(route.source_tensor);
      const TensorRef target = tensor(route.target_tensor);
      if (source.data == nullptr || target.data == nullptr) return;
      spans_.for_each_place(span, [&](const BlockPlace& place) {
        copy_scaled(place.in(source, route.source), place.in(target, route.target), route.scale);
      });
    });
  }

 private:
  [[nodiscard]] TensorRef tensor(int32_t index) const {
    if (index == kInWorkspace) return {memory_.at(Space::kWorkspace), work_.wire};
    return memory_.at<TensorRef>(Space::kArguments)[index];
  }

  Copy work_;
  Memory memory_;
  RouteSpans spans_;
};

// Each thread takes whole matrices while there are matrices and lanes left, and keeps its lane,
// which is then in its cache. The other threads join in the products of those that are running.
class OrthogonalizeKernel final : public CpuKernel {
 public:
  OrthogonalizeKernel(Orthogonalize work, const Memory& memory)
      : work_(std::move(work)), workspace_(memory.at(Space::kWorkspace)) {}

  void run(const Kernels& kernels, Parallel& parallel) noexcept override {
    if (work_.rows == 0 || work_.columns == 0) return;
    const int64_t lane_bytes = lane_of(kCpuProfile, work_.precision, work_.n(), work_.m()).bytes();
    parallel.for_each(work_.count, work_.lanes, [&](int64_t index, int64_t seat) {
      const bool tall = work_.transposed || index >= work_.count - work_.turned;
      const Block matrix{.data = workspace_ + work_.offset + index * work_.stride,
                         .dtype = work_.wire,
                         .rows = work_.m(),
                         .columns = work_.n(),
                         .row_stride = tall ? work_.n() : 1,
                         .column_stride = tall ? 1 : work_.m()};
      run_program(kernels, parallel, work_.program,
                  {.matrix = matrix,
                   .precision = work_.precision,
                   .lane = workspace_ + work_.scratch + seat * lane_bytes,
                   .shared = workspace_ + work_.shared});
    });
  }

 private:
  Orthogonalize work_;
  std::byte* workspace_;
};

struct Preparer {
  using Result = std::unique_ptr<CpuKernel>;

  Result operator()(const Scan& work) const { return std::make_unique<ScanKernel>(work, memory); }
  Result operator()(const Copy& work) const { return std::make_unique<CopyKernel>(work, memory); }
  Result operator()(const Decide& work) const {
    return std::make_unique<DecideKernel>(work, memory);
  }
  Result operator()(const Orthogonalize& work) const {
    return std::make_unique<OrthogonalizeKernel>(work, memory);
  }
  Result operator()(const SumQuotients& work) const {
    return std::make_unique<QuotientKernel>(work, memory);
  }
  template <typename Operation>
  Result operator()(const Operation& work) const {
    if constexpr (requires { work.routes; }) {
      return std::make_unique<UpdateKernel<Operation>>(work, memory);
    } else {
      return prepare_lines(work, memory);
    }
  }

  const Memory& memory;
};

}  // namespace

std::unique_ptr<CpuKernel> prepare_kernel(const Work& work, const Memory& memory) {
  return std::visit(Preparer{memory}, work);
}

}  // namespace muon::cpu

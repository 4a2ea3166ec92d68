// A step's schedule while it is being written: names its operations, and says where their tables
// and buffers lie.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "src/plan/neuron_table.hpp"
#include "src/plan/plan.hpp"
#include "src/schedule/schedule.hpp"

namespace muon {

// The slots and logits of some consecutive buckets.
struct SlotRange {
  int32_t begin = 0;
  int32_t end = 0;
  Range logits;
  int32_t first_sum = 0;
  int32_t end_sum = 0;
  Range factors;

  [[nodiscard]] Range sums() const { return entries<ExactSum>(Space::kSums, first_sum, end_sum); }
  [[nodiscard]] Range tensors() const { return entries<char>(Space::kTensors, begin, end); }
  [[nodiscard]] Range bindings() const { return entries<Binding>(Space::kArguments, begin, end); }
  [[nodiscard]] Range votes() const { return entries<Vote>(Space::kVotes, begin, end); }
  [[nodiscard]] Range decisions() const { return entries<Decision>(Space::kDecisions, begin, end); }
  [[nodiscard]] Range outcomes() const { return entries<Outcome>(Space::kOutcomes, begin, end); }
  [[nodiscard]] Range counts() const { return entries<int64_t>(Space::kCounts, begin, end); }
};

inline SlotRange tables_of(const Plan& plan, std::span<const Bucket> buckets) {
  const ParamPlan& first = plan.params[buckets.front().params.front()];
  const ParamPlan& last = plan.params[buckets.back().params.back()];
  return {first.slot,
          last.slot + 1,
          entries<float>(Space::kLogits, first.first_logit,
                         last.first_logit + last.layout->heads.num_logits),
          first.first_sum,
          last.first_sum + last.num_sums(),
          entries<double>(Space::kFactors, first.first_factor, last.first_factor + last.num_jobs)};
}

struct StepWriter {
  StepWriter(const Plan& plan, int32_t rank)
      : plan(plan), rank(rank), neurons(neuron_table_of(plan, rank)) {}

  // The workspace's regions after the ring.
  [[nodiscard]] int64_t share_offset() const {
    return plan.ring_size * plan.cost(rank).stage_bytes;
  }
  [[nodiscard]] int64_t scratch_offset() const {
    return share_offset() + plan.cost(rank).share_bytes;
  }
  [[nodiscard]] int64_t aside_offset() const {
    return scratch_offset() + plan.cost(rank).scratch_bytes;
  }

  [[nodiscard]] SlotRange tables(int32_t bucket) const {
    return tables_of(plan, std::span(plan.buckets).subspan(bucket, 1));
  }

  [[nodiscard]] Range neuron_table() const {
    return entries<float>(Space::kNeurons, 0, neurons.size());
  }

  template <typename Action>
  Operation operation(const char* verb, Phase phase, int32_t bucket, Action action,
                      std::vector<Range> reads = {}, std::vector<Range> writes = {}) const {
    std::string name = verb;
    if (bucket != kNone) name += concat(" bucket '", plan.buckets[bucket].name, "'");
    return {std::move(action), std::move(name), phase, bucket, std::move(reads), std::move(writes)};
  }

  template <typename Action>
  void add(const char* verb, Phase phase, int32_t bucket, Action action,
           std::vector<Range> reads = {}, std::vector<Range> writes = {}) {
    schedule.add(
        operation(verb, phase, bucket, std::move(action), std::move(reads), std::move(writes)));
  }

  void add_on(Stream stream, Operation operation) {
    operation.stream = stream;
    schedule.add(std::move(operation));
  }

  void add_collect(const char* verb, int32_t bucket, Collect collect, int64_t sent,
                   int64_t received) {
    Operation counted = operation(verb, Phase::kExchange, bucket, std::move(collect));
    counted.bytes_sent = sent;
    counted.bytes_received = received;
    schedule.add(std::move(counted));
  }

  const Plan& plan;
  int32_t rank;
  NeuronTable neurons;
  Schedule schedule;
};

}  // namespace muon

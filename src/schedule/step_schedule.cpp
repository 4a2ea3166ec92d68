#include "src/schedule/step_schedule.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "src/plan/links.hpp"
#include "src/plan/pipeline.hpp"
#include "src/schedule/resident_work.hpp"
#include "src/schedule/subgroups.hpp"

namespace muon {
namespace {

// The stream for packing, unpacking and the copies around an exchange. On the transfer stream they
// run beside another bucket's products, but hold up transfers, so the link must have time to spare.
Stream elementwise_stream(const Plan& plan, const RankCost& cost) {
  const double link = static_cast<double>(std::max(cost.bytes_sent, cost.bytes_received)) /
                      overall_bandwidth(plan.description->machine);
  const bool idle = 2 * link <= cost.flops / plan.profile.flops;
  return plan.profile.overlaps && plan.ring_size > 1 && idle ? Stream::kTransfer : Stream::kCompute;
}

class StepBuilder {
 public:
  StepBuilder(const Plan& plan, int32_t rank, const StepShape& shape)
      : plan_(plan),
        rank_(rank),
        shape_(shape),
        cost_(plan.cost(rank)),
        elementwise_(elementwise_stream(plan, cost_)),
        subgroups_(subgroups_of(plan, rank)),
        loads_(plan),
        stages_(plan.ring_size),
        programs_(plan, shape.iterations),
        writer_(plan, rank) {}

  Schedule build() {
    for (const std::vector<int32_t>& ranks : subgroups_.splits) {
      writer_.schedule.splits.push_back(ranks.empty() ? kNone
                                                      : writer_.schedule.subgroup_of(ranks));
    }
    const int32_t count = count_of(plan_.buckets);
    if (!shape_.early && count > 0) guard(plan_.buckets, kNone);
    for (const auto [move, bucket] : pipeline_of(count, plan_.ring_size, shape_.early)) {
      Stage& stage = stages_[bucket % plan_.ring_size];
      switch (move) {
        case Move::kSend:
          send_off(bucket, stage);
          break;
        case Move::kWork:
          work_on(bucket, stage);
          break;
        case Move::kReturn:
          bring_back(bucket, stage);
          break;
        case Move::kUpdate:
          writer_.add_on(elementwise_,
                         update(bucket, std::move(stage.unpack), {stage.whole, stage.mine}));
          break;
      }
    }
    keep_neurons();

    writer_.schedule.result = entries<Outcome>(Space::kOutcomes, 0, count_of(plan_.params));
    writer_.schedule.workspace_bytes = plan_.workspace_bytes(rank_);
    return std::move(writer_.schedule);
  }

 private:
  void add_elementwise(const char* verb, Phase phase, int32_t bucket, Work work,
                       std::vector<Range> reads, std::vector<Range> writes) {
    writer_.add_on(elementwise_, writer_.operation(verb, phase, bucket, std::move(work),
                                                   std::move(reads), std::move(writes)));
  }

  void add_exchange(const char* verb, int32_t bucket, Exchange exchange) {
    if (exchange.sends.empty() && exchange.receives.empty()) return;
    const Slices& mesh = *plan_.params[plan_.buckets[bucket].params.front()].bucket_mesh;
    const std::vector<int32_t>& ranks = subgroups_.exchanges.at(mesh.fingerprint());
    if (count_of(ranks) < plan_.num_ranks())
      exchange.subgroup = writer_.schedule.subgroup_of(ranks);
    writer_.add(verb, Phase::kExchange, bucket, std::move(exchange));
  }

  // All ranks agree on what to do with some buckets, before any of them changes.
  void guard(std::span<const Bucket> buckets, int32_t bucket) {
    const SlotRange own = tables_of(plan_, buckets);
    Scan scan{own.begin, own.end};
    for (const Bucket& each : buckets) {
      for (const Job* job :
           append_scan_routes(scan.routes, plan_, rank_, each,
                              formats_of(plan_, each, shape_.iterations), shape_.strides)) {
        scan.loads.push_back(split_load(programs_.of(*job)).load);
      }
    }
    Scan again{own.begin, own.end, {}, scan.loads, true};
    std::ranges::copy_if(scan.routes, std::back_inserter(again.routes),
                         [](const Route& route) { return route.factor >= 0; });
    // An early step's guards come between other buckets' products.
    const Stream stream = shape_.early ? elementwise_ : Stream::kCompute;

    writer_.add_on(stream, writer_.operation("upload", Phase::kGuard, bucket,
                                             Upload{own.bindings(), own.bindings().offset}));
    writer_.add_on(stream,
                   writer_.operation("scan", Phase::kGuard, bucket, Work(std::move(scan)),
                                     {own.bindings(), own.counts(), own.outcomes(), own.tensors()},
                                     {own.factors, own.votes(), own.logits}));
    if (plan_.num_ranks() > 1) {
      writer_.add(bucket == kNone ? "agree on the step, before the first bucket" : "agree on",
                  Phase::kGuard, bucket, Collect{.data = own.votes(), .dtype = Dtype::kF64});
      writer_.add("share logits", Phase::kGuard, bucket,
                  Collect{.data = own.logits, .reduction = Reduction::kMax});
    }
    writer_.add_on(stream,
                   writer_.operation("decide", Phase::kGuard, bucket,
                                     Work(Decide{own.begin, own.end, plan_.num_ranks()}),
                                     {own.bindings(), own.votes(), own.outcomes(), own.counts()},
                                     {own.decisions(), own.outcomes(), own.counts()}));
    // An early step cannot clip.
    if (again.routes.empty() || shape_.early) return;
    writer_.add("measure what is clipped", Phase::kGuard, bucket, Work(std::move(again)),
                {own.bindings(), own.counts(), own.decisions(), own.tensors()}, {own.factors});
  }

  StageLayout layout_of(const Bucket& bucket) {
    const std::vector<Load> loads = loads_.count(bucket);
    const auto own = std::ranges::find(loads, plan_.classes->of(rank_), &Load::rank_class);
    return own == loads.end() ? StageLayout{} : own->stage;
  }

  void send_off(int32_t bucket, Stage& stage) {
    if (shape_.early) guard(std::span(plan_.buckets).subspan(bucket, 1), bucket);
    const Bucket& planned = plan_.buckets[bucket];
    stage = make_stage(plan_, rank_, planned, layout_of(planned),
                       formats_of(plan_, planned, shape_.iterations), shape_.strides,
                       bucket % plan_.ring_size * cost_.stage_bytes);
    const SlotRange own = writer_.tables(bucket);
    add_elementwise("pack", Phase::kPack, bucket, std::move(stage.pack),
                    {own.bindings(), own.decisions(), own.factors, own.tensors()},
                    {own.tensors(), stage.whole, stage.mine});
    add_elementwise("repeat", Phase::kPack, bucket, std::move(stage.repeat), {stage.whole},
                    {stage.mine});
    add_exchange("gather", bucket, std::move(stage.gather));
    // On the transfer stream, it must not queue behind later buckets' transfers.
    if (elementwise_ == Stream::kTransfer) assemble(bucket, stage);
  }

  void assemble(int32_t bucket, Stage& stage) {
    add_elementwise("assemble", Phase::kPack, bucket, std::move(stage.assemble), {stage.theirs},
                    {stage.whole});
  }

  void split(int32_t bucket, Stage& stage) {
    add_elementwise("split", Phase::kPack, bucket, std::move(stage.split), {stage.whole},
                    {stage.mine, stage.theirs});
  }

  void work_on(int32_t bucket, Stage& stage) {
    const SlotRange own = writer_.tables(bucket);
    add_elementwise("update", Phase::kUpdate, bucket, std::move(stage.elementwise),
                    {own.bindings(), own.decisions(), own.logits, own.tensors()},
                    {own.outcomes(), own.tensors()});
    if (elementwise_ == Stream::kCompute) assemble(bucket, stage);
    add_resident_work(writer_, programs_, bucket, stage);
    if (elementwise_ == Stream::kCompute) split(bucket, stage);
  }

  // Each round is unpacked on the transfer stream, which frees the buffer for the next while the
  // compute stream is busy with a later bucket.
  void bring_back(int32_t bucket, Stage& stage) {
    if (elementwise_ == Stream::kTransfer) split(bucket, stage);
    add_exchange("scatter", bucket, std::move(stage.scatter));
    sum_quotients(bucket, stage);
    for (const SharedResults& results : stage.shared) {
      const int32_t subgroup = writer_.schedule.subgroup_of(results.ranks());
      for (ShareRound& round : make_share_rounds(plan_, results, plan_.buckets[bucket].wire,
                                                 shape_.strides, writer_.share_offset())) {
        round.unpack.wire = stage.formats.result;
        Operation unpack = update(bucket, std::move(round.unpack), {round.gather.data});
        round.gather.subgroup = subgroup;
        writer_.add_collect("share", bucket, std::move(round.gather), round.bytes_sent,
                            round.bytes_received);
        writer_.add_on(Stream::kTransfer, std::move(unpack));
      }
    }
  }

  // On the transfer stream, so that the results' return need not wait for a later bucket's
  // products.
  void sum_quotients(int32_t bucket, Stage& stage) {
    const SlotRange own = writer_.tables(bucket);
    stage.quotients.begin = own.first_sum;
    stage.quotients.end = own.end_sum;
    Operation dry_run = writer_.operation(
        "sum quotients", Phase::kUpdate, bucket, Work(std::move(stage.quotients)),
        {stage.whole, stage.mine, own.bindings(), own.decisions(), own.tensors()}, {own.sums()});
    writer_.add_on(Stream::kTransfer, std::move(dry_run));
    if (plan_.num_ranks() == 1) return;
    int64_t bytes = 0;
    for (const int32_t param : plan_.buckets[bucket].params) {
      bytes += all_reduce_bytes(plan_.params[param].num_sums() * int64_t{sizeof(ExactSum)},
                                plan_.num_ranks());
    }
    writer_.add_collect("share quotients", bucket, {.data = own.sums(), .dtype = Dtype::kF64},
                        bytes, bytes);
  }

  // These count as the last bucket's, since they must wait until every bucket is handed over.
  void keep_neurons() {
    if (writer_.neurons.size() == 0) return;
    const int32_t last = count_of(plan_.buckets) - 1;
    KeepNeurons keep;
    for (const auto& [ranks, params, begin, end] : writer_.neurons.sections) {
      int64_t bytes = 0;
      for (const int32_t index : params) {
        const int64_t length = plan_.params[index].shard_of(kNeuronVariance, rank_).elements;
        keep.spans.push_back({plan_.params[index].slot, 0, writer_.neurons.starts[index], length});
        bytes += all_reduce_bytes(length * int64_t{sizeof(float)}, count_of(ranks));
      }
      if (ranks.size() == 1) continue;
      const bool everyone = count_of(ranks) == plan_.num_ranks();
      writer_.add_collect("share neurons after", last,
                          {.subgroup = everyone ? kAllRanks : writer_.schedule.subgroup_of(ranks),
                           .data = entries<float>(Space::kNeurons, begin, end),
                           .reduction = Reduction::kMax},
                          bytes, bytes);
    }
    const SlotRange all = tables_of(plan_, plan_.buckets);
    writer_.add("keep neurons after", Phase::kUpdate, last, Work(std::move(keep)),
                {all.bindings(), all.decisions()}, {writer_.neuron_table(), all.tensors()});
  }

  [[nodiscard]] Operation update(int32_t bucket, Unpack unpack, std::vector<Range> reads) const {
    const SlotRange own = writer_.tables(bucket);
    reads.insert(reads.end(),
                 {own.bindings(), own.decisions(), own.logits, own.sums(), own.tensors()});
    return writer_.operation("unpack", Phase::kUpdate, bucket, Work(std::move(unpack)),
                             std::move(reads), {own.outcomes(), own.tensors()});
  }

  const Plan& plan_;
  int32_t rank_;
  const StepShape& shape_;
  const RankCost& cost_;
  Stream elementwise_;
  Subgroups subgroups_;
  LoadCounter loads_;
  std::vector<Stage> stages_;  // The ring.
  Programs programs_;
  StepWriter writer_;
};

}  // namespace

StepShape default_step_shape(const Plan& plan, int32_t rank) {
  StepShape shape;
  for (const ParamPlan& param : plan.params) {
    const Index dense = dense_strides(param.shard_of(rank).local_shape);
    shape.strides.push_back({dense, dense, dense, dense});
  }
  for (const Group& group : plan.description->groups) shape.iterations.push_back(group.iteration);
  return shape;
}

Schedule make_step_schedule(const Plan& plan, int32_t rank, const StepShape& shape) {
  return StepBuilder(plan, rank, shape).build();
}

}  // namespace muon

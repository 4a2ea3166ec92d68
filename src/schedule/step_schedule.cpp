#include "src/schedule/step_schedule.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "src/schedule/newton_schulz.hpp"

namespace muon {
namespace {

// The slots and logits of some consecutive buckets.
struct Tables {
  int32_t begin = 0;
  int32_t end = 0;
  Range logits;

  [[nodiscard]] Range tensors() const { return entries<char>(Space::kTensors, begin, end); }
  [[nodiscard]] Range bindings() const { return entries<Binding>(Space::kArguments, begin, end); }
  [[nodiscard]] Range votes() const { return entries<Vote>(Space::kVotes, begin, end); }
  [[nodiscard]] Range decisions() const { return entries<Decision>(Space::kDecisions, begin, end); }
  [[nodiscard]] Range outcomes() const { return entries<Outcome>(Space::kOutcomes, begin, end); }
  [[nodiscard]] Range counts() const { return entries<int64_t>(Space::kCounts, begin, end); }
};

Tables tables_of(const Plan& plan, std::span<const Bucket> buckets) {
  const ParamPlan& first = plan.params[buckets.front().params.front()];
  const ParamPlan& last = plan.params[buckets.back().params.back()];
  return {first.slot, last.slot + 1,
          entries<float>(Space::kLogits, first.first_logit,
                         last.first_logit + last.layout->heads.num_logits)};
}

// Distributed matrices that the same ranks sum, after the same programs.
struct Squad {
  int32_t team = 0;
  int32_t group = 0;
  const Crew* crew = nullptr;
  std::vector<Resident> residents;
};

class StepBuilder {
 public:
  StepBuilder(const Plan& plan, int32_t rank, const StepShape& shape)
      : plan_(plan),
        rank_(rank),
        shape_(shape),
        precision_(plan.description->precision),
        scratch_offset_(plan.ring_size * plan.shares[rank].stage_bytes),
        stages_(plan.buckets.size()) {}

  // While bucket i is orthogonalised, bucket i - 1 returns and then later ones arrive. All ranks
  // communicate in this one order, whatever the buckets' meshes, so they cannot deadlock.
  Schedule build() {
    const int32_t count = count_of(plan_.buckets);
    const bool pipelined = plan_.ring_size > 1;
    // An early step would wait for the gradients of any bucket that it ran ahead to.
    const int32_t ahead = plan_.ring_size == kLongRing && !shape_.early ? 3 : (pipelined ? 2 : 1);
    const int32_t behind = pipelined ? 1 : 0;
    if (!shape_.early && count > 0) guard(plan_.buckets, kNone);
    for (int32_t bucket = 0; bucket < std::min(ahead, count); ++bucket) send_off(bucket);
    for (int32_t bucket = 0; bucket < count; ++bucket) {
      work_on(bucket);
      if (bucket >= behind) update(bucket - behind);
      if (bucket + ahead < count) send_off(bucket + ahead);
    }
    if (pipelined) update(count - 1);

    schedule_.result = entries<Outcome>(Space::kOutcomes, 0, count_of(plan_.params));
    schedule_.workspace_bytes = plan_.workspace_bytes(rank_);
    return std::move(schedule_);
  }

 private:
  template <typename Action>
  void add(const char* verb, Phase phase, int32_t bucket, Action action,
           std::vector<Range> reads = {}, std::vector<Range> writes = {}) {
    std::string name = verb;
    if (bucket != kNone) name += concat(" bucket '", plan_.buckets[bucket].name, "'");
    schedule_.add(
        {std::move(action), std::move(name), phase, bucket, std::move(reads), std::move(writes)});
  }

  [[nodiscard]] Tables tables(int32_t bucket) const {
    return tables_of(plan_, std::span(plan_.buckets).subspan(bucket, 1));
  }

  // All ranks agree on what to do with some buckets, before any of them changes.
  void guard(std::span<const Bucket> buckets, int32_t bucket) {
    const Tables own = tables_of(plan_, buckets);
    Scan scan{own.begin, own.end};
    for (const Bucket& each : buckets)
      append_scan_routes(scan.routes, plan_, rank_, each, shape_.strides);

    add("upload", Phase::kGuard, bucket, Upload{own.bindings(), own.bindings().offset});
    add("scan", Phase::kGuard, bucket, Work(std::move(scan)), {own.bindings(), own.tensors()},
        {own.votes(), own.logits});
    if (plan_.num_ranks() > 1) {
      add(bucket == kNone ? "agree on the step, before the first bucket" : "agree on",
          Phase::kGuard, bucket, Collect{.data = own.votes(), .dtype = Dtype::kF64});
      add("share logits", Phase::kGuard, bucket,
          Collect{.data = own.logits, .reduction = Reduction::kMax});
    }
    add("decide", Phase::kGuard, bucket, Work(Decide{own.begin, own.end, plan_.num_ranks()}),
        {own.bindings(), own.votes(), own.counts()},
        {own.decisions(), own.outcomes(), own.counts()});
  }

  void send_off(int32_t bucket) {
    if (shape_.early) guard(std::span(plan_.buckets).subspan(bucket, 1), bucket);
    const int64_t offset = bucket % plan_.ring_size * plan_.shares[rank_].stage_bytes;
    Stage& stage = stages_[bucket];
    stage = make_stage(plan_, rank_, plan_.buckets[bucket], shape_.strides, offset);
    const Tables own = tables(bucket);
    add("pack", Phase::kPack, bucket, Work(std::move(stage.pack)),
        {own.bindings(), own.decisions(), own.tensors()}, {own.tensors(), stage.whole, stage.mine});
    add("repeat", Phase::kPack, bucket, Work(std::move(stage.repeat)), {stage.whole}, {stage.mine});
    add("gather", Phase::kExchange, bucket, std::move(stage.gather));
  }

  void work_on(int32_t bucket) {
    Stage& stage = stages_[bucket];
    const Tables own = tables(bucket);
    add("adamw", Phase::kUpdate, bucket, Work(std::move(stage.adamw)),
        {own.bindings(), own.decisions(), own.logits, own.tensors()}, {own.tensors()});
    add("assemble", Phase::kPack, bucket, Work(std::move(stage.assemble)), {stage.theirs},
        {stage.whole});

    const auto distributed = std::ranges::find_if(stage.residents, [](const Resident& resident) {
      return resident.job->site->is_distributed();
    });
    orthogonalize_whole(bucket, {stage.residents.begin(), distributed});
    for (const Squad& squad : squads_of({distributed, stage.residents.end()})) {
      orthogonalize_distributed(bucket, squad);
    }

    add("split", Phase::kPack, bucket, Work(std::move(stage.split)), {stage.whole}, {stage.theirs});
    add("scatter", Phase::kExchange, bucket, std::move(stage.scatter));
  }

  void update(int32_t bucket) {
    Stage& stage = stages_[bucket];
    const Tables own = tables(bucket);
    add("unpack", Phase::kUpdate, bucket, Work(std::move(stage.unpack)),
        {own.bindings(), own.decisions(), own.logits, own.tensors(), stage.whole, stage.mine},
        {own.tensors()});
  }

  [[nodiscard]] int32_t group_of(const Resident& resident) const {
    return plan_.description->params[resident.job->param].group;
  }

  [[nodiscard]] bool runs_alone(const Resident& resident) const {
    return plan_.profile.alone_seconds > 0 && plan_.is_repeated(*resident.job);
  }

  const Program& program_of(const Resident& resident) {
    const bool square = resident.rows == resident.columns;
    Program& program = programs_[{group_of(resident), square}];
    if (program.empty())
      program = newton_schulz(shape_.iterations[group_of(resident)], precision_, square);
    return program;
  }

  // `count` matrices from `first` on. `shared` is empty, or where a distributed matrix's sums are.
  void orthogonalize(int32_t bucket, const Resident& first, int64_t count, const Program& program,
                     std::vector<Range> shared = {}) {
    const Dtype wire = plan_.buckets[bucket].wire;
    Orthogonalize work{.wire = wire,
                       .precision = precision_,
                       .rows = first.rows,
                       .columns = first.columns,
                       .transposed = first.job->site->transposed,
                       .count = count,
                       .offset = first.offset,
                       .stride = matrix_stride(first.rows * first.columns, wire),
                       .scratch = scratch_offset_,
                       .shared = shared.empty() ? 0 : shared.front().offset,
                       .program = program};
    const Lane lane = lane_of(plan_.profile, precision_, work.n(), work.m());
    work.lanes = runs_alone(first) ? 1 : lanes_for(plan_.profile, lane, count);
    std::vector<Range> reads = std::move(shared);
    reads.push_back({Space::kWorkspace, work.offset, count * work.stride});
    std::vector<Range> writes = reads;
    writes.push_back({Space::kWorkspace, work.scratch, work.lanes * lane.bytes()});
    add("orthogonalize", Phase::kOrthogonalize, bucket, Work(std::move(work)), std::move(reads),
        std::move(writes));
  }

  void orthogonalize_whole(int32_t bucket, std::span<const Resident> residents) {
    while (!residents.empty()) {
      const Resident& first = residents.front();
      const auto end = std::ranges::find_if(residents, [&](const Resident& other) {
        return other.rows != first.rows || other.columns != first.columns ||
               runs_alone(other) != runs_alone(first) || program_of(other) != program_of(first);
      });
      orthogonalize(bucket, first, end - residents.begin(), program_of(first));
      residents = {end, residents.end()};
    }
  }

  std::vector<Squad> squads_of(std::span<const Resident> residents) {
    std::vector<Squad> squads;
    for (const Resident& resident : residents) {
      const Crew* crew = plan_.params[resident.job->param].crew.get();
      std::vector<int32_t> ranks;
      for (const Holding& holding : resident.job->holdings) {
        ranks.push_back(crew->source(rank_, holding.shard));
      }
      const int32_t team = schedule_.team_of(ranks);
      const int32_t group = group_of(resident);
      auto squad = std::ranges::find_if(squads, [&](const Squad& other) {
        return other.team == team && other.group == group && other.crew == crew;
      });
      if (squad == squads.end()) squad = squads.insert(squad, {team, group, crew});
      squad->residents.push_back(resident);
    }
    return squads;
  }

  void orthogonalize_distributed(int32_t bucket, const Squad& squad) {
    const std::vector<Program> programs =
        distributed_newton_schulz(shape_.iterations[squad.group], precision_);
    const int64_t sums_offset = scratch_offset_ + plan_.shares[rank_].scratch_bytes;
    const int64_t norms_bytes = count_of(squad.residents) * size_of(Dtype::kF64);
    for (size_t index = 0; index < programs.size(); ++index) {
      Range norms{Space::kWorkspace, sums_offset, 0};
      Range grams{Space::kWorkspace, sums_offset + round_up(norms_bytes, kAlignment), 0};
      for (const Resident& resident : squad.residents) {
        const int64_t n = resident.job->site->transposed ? resident.columns : resident.rows;
        const Range norm = extend(norms, size_of(Dtype::kF64));
        const Range gram = extend(grams, n * n * size_of(Dtype::kF32));
        orthogonalize(bucket, resident, 1, programs[index], {index < 2 ? norm : gram});
      }
      if (index == 1 || index + 1 == programs.size()) continue;
      sum(bucket, squad, index == 0 ? norms : grams, index == 0 ? Dtype::kF64 : Dtype::kF32);
    }
  }

  // Each replica's team may add in an order of its own, so all then take the first one's total.
  void sum(int32_t bucket, const Squad& squad, const Range& data, Dtype dtype) {
    add("sum", Phase::kExchange, bucket,
        Collect{CollectiveKind::kAllReduce, squad.team, data, dtype});
    const auto replicas = squad.crew->holders(squad.crew->shard_of(rank_));
    if (replicas.size() == 1) return;
    const int32_t team = schedule_.team_of({replicas.begin(), replicas.end()});
    add("share sums", Phase::kExchange, bucket,
        Collect{CollectiveKind::kBroadcast, team, data, dtype});
  }

  // Grows `region` by `bytes`, and returns the new part.
  static Range extend(Range& region, int64_t bytes) {
    return {region.space, region.offset + std::exchange(region.bytes, region.bytes + bytes), bytes};
  }

  const Plan& plan_;
  int32_t rank_;
  const StepShape& shape_;
  Dtype precision_;
  int64_t scratch_offset_;
  std::vector<Stage> stages_;
  std::map<std::pair<int32_t, bool>, Program> programs_;
  Schedule schedule_;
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

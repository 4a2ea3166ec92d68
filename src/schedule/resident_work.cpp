#include "src/schedule/resident_work.hpp"

#include <algorithm>

#include "src/schedule/owner_work.hpp"

namespace muon {
namespace {

// Distributed matrices that the same ranks sum, after the same programs.
struct GramBatch {
  int32_t subgroup = 0;
  int32_t group = 0;
  const TeamKind* kind = nullptr;
  std::vector<Resident> residents;
};

class Batcher {
 public:
  Batcher(StepWriter& writer, Programs& programs, int32_t bucket, const Formats& formats)
      : writer_(writer),
        programs_(programs),
        plan_(writer.plan),
        precision_(plan_.description->precision),
        bucket_(bucket),
        formats_(formats) {}

  // The distributed ones come last.
  void add(std::span<const Resident> residents) {
    const auto distributed = std::ranges::find_if(
        residents, [](const Resident& resident) { return resident.job->is_distributed(); });
    orthogonalize_whole({residents.begin(), distributed});
    for (const GramBatch& batch : gram_batches({distributed, residents.end()})) {
      orthogonalize_distributed(batch);
    }
  }

 private:
  // Where a batch can change a matrix's bits, all the teams that repeat it must form the same one.
  [[nodiscard]] bool may_batch(const Job& one, const Job& other) const {
    if (plan_.profile.alone_seconds == 0 || (!one.repeated && !other.repeated)) return true;
    return &one.kind() == &other.kind() && one.alone == other.alone;
  }

  [[nodiscard]] MatrixBatch batch_from(const Resident& first) const {
    return {first.rows, first.columns, first.offset,
            matrix_stride(first.rows * first.columns, plan_.buckets[bucket_].wire)};
  }

  // Places `work`, which has its types, counts and program. `job` is the first matrix's. `shared`
  // is empty, or where a distributed matrix's sums are.
  void orthogonalize(const Job& job, const MatrixBatch& matrices, Orthogonalize work,
                     std::vector<Range> shared = {}) {
    const int64_t count = work.count;
    work.precision = precision_;
    work.rows = matrices.rows;
    work.columns = matrices.columns;
    work.transposed = job.is_distributed() ? job.transposed : matrices.rows > matrices.columns;
    work.offset = matrices.offset;
    work.stride = matrices.stride;
    work.scratch = writer_.scratch_offset();
    work.shared = shared.empty() ? 0 : shared.front().offset;
    const Lane lane = lane_of(plan_.profile, precision_, work.n(), work.m());
    work.lanes = plan_.runs_alone(job) ? 1 : lanes_for(plan_.profile, lane, count);
    std::vector<Range> reads = std::move(shared);
    reads.push_back({Space::kWorkspace, work.offset, count * work.stride});
    std::vector<Range> writes = reads;
    writes.push_back({Space::kWorkspace, work.scratch, work.lanes * lane.bytes()});
    writer_.add("orthogonalize", Phase::kOrthogonalize, bucket_, Work(std::move(work)),
                std::move(reads), std::move(writes));
  }

  [[nodiscard]] NeuronSpan neurons_of(const Job& job, const Treatment& treatment) const {
    const ParamPlan& param = plan_.params[job.param];
    const int64_t offset =
        param.layout->neurons->offset_of(job.index, param.shard_of(kNeuronVariance, writer_.rank));
    return {param.slot, offset, writer_.neurons.starts[job.param] + offset,
            treatment.by_columns ? job.matrix->columns : job.matrix->rows};
  }

  [[nodiscard]] TreatedBatch treated(std::span<const Resident> residents) const {
    const Job& first = *residents.front().job;
    TreatedBatch batch{.treatment = plan_.treatment(first),
                       .wire = plan_.buckets[bucket_].wire,
                       .count = std::ssize(residents),
                       .whole = batch_from(residents.front()),
                       .aside_offset = writer_.aside_offset()};
    batch.aside = aside_of(batch.treatment, *first.matrix, batch.wire);
    for (const Resident& resident : residents) {
      if (batch.treatment.has_neurons) {
        batch.neurons.push_back(neurons_of(*resident.job, batch.treatment));
      }
    }
    return batch;
  }

  // Newton-Schulz on whole matrices of one shape and treatment, and on `turned` ones that follow
  // them, with all that their rules add.
  void treat(std::span<const Resident> residents, std::span<const Resident> turned) {
    std::vector<TreatedBatch> batches{treated(residents)};
    if (!turned.empty()) batches.push_back(treated(turned));
    const SlotRange own = writer_.tables(bucket_);
    const auto add_all = [&](const char* verb, Phase phase, std::vector<Work> OwnerWork::* works) {
      for (const TreatedBatch& batch : batches) {
        OwnerWork all = owner_work_of(batch);
        for (Work& work : all.*works) {
          writer_.add(
              verb, phase, bucket_, std::move(work),
              {own.bindings(), own.decisions(), own.tensors()},
              {{Space::kWorkspace, batch.whole.offset, batch.count * batch.whole.stride},
               {Space::kWorkspace, writer_.aside_offset(), batch.count * batch.aside.bytes()},
               writer_.neuron_table()});
        }
      }
    };
    const Job& first = *residents.front().job;
    const Program& program = programs_.of(first);
    add_all("prepare", Phase::kPack, &OwnerWork::before);
    orthogonalize(first, owner_work_of(batches.front()).iterated,
                  {.wire = formats_.input,
                   .count = std::ssize(residents) + std::ssize(turned),
                   .program = formats_.normalized ? split_load(program).rest : program,
                   .turned = std::ssize(turned),
                   .result = formats_.result});
    add_all("adapt", Phase::kUpdate, &OwnerWork::after);
  }

  // Those at the start that have the first one's shape and treatment, and can share its batch.
  std::span<const Resident> alike_in(std::span<const Resident> residents) {
    const Resident& first = residents.front();
    return {residents.begin(), std::ranges::find_if(residents, [&](const Resident& other) {
              return other.rows != first.rows || other.columns != first.columns ||
                     !may_batch(*first.job, *other.job) ||
                     programs_.of(*other.job) != programs_.of(*first.job) ||
                     plan_.treatment(*other.job) != plan_.treatment(*first.job);
            })};
  }

  // Whether tall matrices can share the batch of wide ones. Not under a rule that chooses slices,
  // since those are copied aside a shape at a time.
  bool can_join_turned(const Resident& wide, const Resident& tall) {
    return wide.rows < wide.columns && tall.rows == wide.columns && tall.columns == wide.rows &&
           may_batch(*wide.job, *tall.job) && programs_.of(*tall.job) == programs_.of(*wide.job) &&
           !plan_.treatment(*wide.job).slices && !plan_.treatment(*tall.job).slices;
  }

  void orthogonalize_whole(std::span<const Resident> residents) {
    while (!residents.empty()) {
      const std::span<const Resident> alike = alike_in(residents);
      residents = residents.subspan(alike.size());
      const bool joins = !residents.empty() && can_join_turned(alike.front(), residents.front());
      const std::span<const Resident> turned = joins ? alike_in(residents) : residents.first(0);
      residents = residents.subspan(turned.size());
      treat(alike, turned);
    }
  }

  std::vector<GramBatch> gram_batches(std::span<const Resident> residents) {
    std::vector<GramBatch> batches;
    for (const Resident& resident : residents) {
      const auto& [kind, team, place] = resident.seat;
      std::vector<int32_t> ranks;
      ranks.reserve(resident.job->holders->places.size());
      for (const auto places : resident.job->holders->places) {
        ranks.push_back(team[places[kind->holders.replica_at(place)]]);
      }
      const GramBatch wanted{writer_.schedule.subgroup_of(ranks),
                             plan_.description->params[resident.job->param].group, kind};
      auto batch = std::ranges::find_if(batches, [&](const GramBatch& other) {
        return other.subgroup == wanted.subgroup && other.group == wanted.group &&
               other.kind == wanted.kind;
      });
      if (batch == batches.end()) batch = batches.insert(batch, wanted);
      batch->residents.push_back(resident);
    }
    return batches;
  }

  void orthogonalize_distributed(const GramBatch& batch) {
    const Dtype exported = exported_dtype(precision_);
    const int64_t norms_bytes = count_of(batch.residents) * size_of(Dtype::kF64);
    for (const GramRound& round : programs_.distributed(batch.group)) {
      const bool by_norm = round.shares == GramRound::Shares::kNorm;
      Range norms{Space::kWorkspace, writer_.aside_offset(), 0};
      Range grams{Space::kWorkspace, writer_.aside_offset() + round_up(norms_bytes, kAlignment), 0};
      std::vector<int64_t> parts;
      for (const Resident& resident : batch.residents) {
        const int64_t n = resident.job->transposed ? resident.columns : resident.rows;
        const Range norm = extend(norms, size_of(Dtype::kF64));
        const Range gram = extend(grams, n * n * size_of(exported));
        parts.push_back(by_norm ? norm.bytes : gram.bytes);
        orthogonalize(*resident.job, batch_from(resident),
                      {.wire = plan_.buckets[bucket_].wire, .count = 1, .program = round.program},
                      {by_norm ? norm : gram});
      }
      if (round.then_summed) {
        sum(batch, by_norm ? norms : grams, parts, by_norm ? Dtype::kF64 : exported);
      }
    }
  }

  // Each replica may add in an order of its own, so all then take the first one's total.
  void sum(const GramBatch& batch, const Range& data, std::span<const int64_t> parts, Dtype dtype) {
    const auto collect = [&](const char* verb, CollectiveKind kind, int32_t subgroup, int passes) {
      const int32_t size = count_of(writer_.schedule.subgroups[subgroup]);
      int64_t bytes = 0;
      for (const int64_t part : parts) bytes += passes * ring_bytes(part, size);
      writer_.add_collect(verb, bucket_, {kind, subgroup, data, dtype}, bytes, bytes);
    };
    collect("sum", CollectiveKind::kAllReduce, batch.subgroup, 2);
    const std::vector<int32_t> replicas =
        plan_.params[batch.residents.front().job->param].replicas_of(writer_.rank);
    if (replicas.size() == 1) return;
    collect("share sums", CollectiveKind::kBroadcast, writer_.schedule.subgroup_of(replicas), 1);
  }

  // Grows `region` by `bytes`, and returns the new part.
  static Range extend(Range& region, int64_t bytes) {
    return {region.space, region.offset + std::exchange(region.bytes, region.bytes + bytes), bytes};
  }

  StepWriter& writer_;
  Programs& programs_;
  const Plan& plan_;
  Dtype precision_;
  int32_t bucket_;
  Formats formats_;
};

}  // namespace

const Program& Programs::of(const Job& job) {
  const Description& description = *plan_.description;
  const int32_t group = description.params[job.param].group;
  const Treatment treatment = plan_.treatment(job);
  const bool square = treatment.rows == treatment.columns;
  Program& program = written_[{group, square}];
  if (program.empty()) program = newton_schulz(iterations_[group], description.precision, square);
  return program;
}

std::vector<GramRound> Programs::distributed(int32_t group) const {
  return distributed_newton_schulz(iterations_[group], plan_.description->precision);
}

void add_resident_work(StepWriter& writer, Programs& programs, int32_t bucket, const Stage& stage) {
  Batcher(writer, programs, bucket, stage.formats).add(stage.residents);
}

}  // namespace muon

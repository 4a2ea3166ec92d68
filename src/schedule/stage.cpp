#include "src/schedule/stage.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>

#include "src/layout/fold.hpp"

namespace muon {
namespace {

// Makes the routes over one parameter's local tensors.
class Router {
 public:
  Router(const ParamPlan& param, int32_t rank, const TensorStrides& strides)
      : param_(param), shard_(param.shard_of(rank)), strides_(strides) {}

  void append(std::vector<Route>& routes, const Part& part, const Box& box,
              const std::optional<Strided>& buffer, Route pattern = {}) const {
    const std::array operands = {
        shard_.locate(part, box, strides_.weight), shard_.locate(part, box, strides_.grad),
        shard_.locate(part, box, strides_.state), shard_.locate(part, box, strides_.update),
        buffer.value_or(Strided{})};
    pattern.slot = param_.slot;
    pattern.buffered = buffer.has_value();
    for (const Folded& block : fold(box, operands)) {
      std::ranges::copy(block.extent, std::begin(pattern.extent));
      pattern.weight = block.walks[0];
      pattern.grad = block.walks[1];
      pattern.state = block.walks[2];
      pattern.update = block.walks[3];
      pattern.buffer = block.walks[4];
      routes.push_back(pattern);
    }
  }

  // As append(), cut so that each route lies within one attention head.
  void append_by_head(std::vector<Route>& routes, const Part& part, const Box& box,
                      const std::optional<Strided>& buffer, Route pattern = {}) const {
    const std::vector<HeadBox>& heads = param_.layout->heads.boxes;
    if (heads.empty()) append(routes, part, box, buffer, pattern);
    for (const HeadBox& head : heads) {
      const std::optional<Box> cut = intersect(box, head.box);
      if (!cut) continue;
      std::optional<Strided> place = buffer;
      for (int32_t dim = 0; place && dim < box.ndim; ++dim) {
        place->offset += (cut->origin[dim] - box.origin[dim]) * place->strides[dim];
      }
      pattern.logit = head.logit < 0 ? -1 : param_.first_logit + head.logit;
      pattern.shares_clip = head.shares_clip;
      append(routes, part, *cut, place, pattern);
    }
  }

 private:
  const ParamPlan& param_;
  const Shard& shard_;
  const TensorStrides& strides_;
};

// Jobs of one crew, and with or without an owner, have their pieces sent between the same pairs of
// ranks. They form a section, and travel in one message for each pair.
struct CrewSection {
  const Crew* crew = nullptr;
  bool repeated = false;

  bool operator==(const CrewSection&) const = default;
};

// A message's pieces, in the order of the bucket's jobs. Offsets count elements.
struct Segment {
  int64_t elements = 0;
  int64_t next = 0;

  Strided take(const Box& box) { return packed(box, std::exchange(next, next + box.elements())); }
};

// By section, which keeps two ranks' messages in the same order; then by peer or by shard.
using Segments = std::map<std::pair<int32_t, int32_t>, Segment>;

class StageBuilder {
 public:
  StageBuilder(const Plan& plan, int32_t rank, const Bucket& bucket,
               std::span<const TensorStrides> strides)
      : plan_(plan),
        rank_(rank),
        bucket_(bucket),
        strides_(strides),
        element_(size_of(bucket.wire)) {
    stage_.pack.wire = stage_.unpack.wire = bucket.wire;
    stage_.repeat.wire = stage_.assemble.wire = stage_.split.wire = bucket.wire;
  }

  Stage build(int64_t offset) {
    std::vector<Role> roles;
    stage_.whole.offset = offset;
    for (const int32_t number : bucket_.jobs) {
      Role role = role_in(plan_.jobs[number]);
      if (!role.works && role.held == 0) continue;
      measure(role);
      roles.push_back(std::move(role));
    }
    stage_.mine = place(mine_, stage_.whole);
    stage_.theirs = place(theirs_, stage_.mine);
    add_transfers();
    for (const Role& role : roles) add_routes(role);
    for (const int32_t param : bucket_.params) add_elementwise(param);
    return std::move(stage_);
  }

 private:
  // This rank's part in a job.
  struct Role {
    const Job* job = nullptr;
    int32_t section = 0;
    int64_t held = 0;
    bool works = false;
    int64_t resident_offset = 0;   // In elements.
    std::vector<int32_t> peers;    // The other workers that it has a segment of `mine` for.
    std::vector<Holding> foreign;  // The shards that it has a segment of `theirs` for.
  };

  Role role_in(const Job& job) {
    const CrewSection section{plan_.params[job.param].crew.get(), job.owner == kEveryHolder};
    const auto known = std::ranges::find(sections_, section);
    Role role{.job = &job, .section = static_cast<int32_t>(known - sections_.begin())};
    if (known == sections_.end()) sections_.push_back(section);

    const Crew& crew = *section.crew;
    const int32_t shard = crew.shard_of(rank_);
    if (crew.slices().slice_of(rank_) != job.site->slice) return role;
    role.held = held_by(job, shard);
    role.works = section.repeated ? role.held > 0 : job.owner == rank_;
    if (job.site->is_distributed()) return role;

    for (const int32_t worker : job.workers()) {
      if (role.held == 0 || worker == rank_) continue;
      if (!section.repeated || crew.source(worker, shard) == rank_) role.peers.push_back(worker);
    }
    if (!role.works) return role;
    const bool serves_replicas =
        !section.repeated && crew.holders(shard, job.site->slice).size() > 1;
    for (const Holding& holding : job.holdings) {
      if (holding.shard != shard || serves_replicas) role.foreign.push_back(holding);
    }
    return role;
  }

  void measure(Role& role) {
    for (const int32_t peer : role.peers) mine_[{role.section, peer}].elements += role.held;
    for (const auto& [shard, elements] : role.foreign)
      theirs_[{role.section, shard}].elements += elements;
    if (!role.works) return;
    const auto [n, m] = extent_of(*role.job, sections_[role.section].crew->shard_of(rank_));
    const bool transposed = role.job->site->transposed;
    const int64_t offset = stage_.whole.offset + stage_.whole.bytes;
    stage_.residents.push_back({role.job, transposed ? m : n, transposed ? n : m, offset});
    stage_.whole.bytes += matrix_stride(n * m, bucket_.wire);
    role.resident_offset = offset / element_;
  }

  Range place(Segments& segments, const Range& after) const {
    Range region{.offset = round_up(after.offset + after.bytes, kAlignment)};
    for (auto& [key, segment] : segments) {
      segment.next = (region.offset + region.bytes) / element_;
      region.bytes += segment.elements * element_;
    }
    return region;
  }

  void add_transfers() {
    const auto transfer = [&](int32_t peer, const Segment& segment) {
      return Transfer{peer, segment.next * element_, segment.elements * element_};
    };
    for (const auto& [key, segment] : mine_) {
      const auto [crew, repeated] = sections_[key.first];
      if (is_source(*crew, key.second))
        stage_.gather.sends.push_back(transfer(key.second, segment));
      if (!repeated) stage_.scatter.receives.push_back(transfer(key.second, segment));
    }
    for (const auto& [key, segment] : theirs_) {
      const auto [crew, repeated] = sections_[key.first];
      const int32_t source = crew->source(rank_, key.second);
      if (source != rank_) stage_.gather.receives.push_back(transfer(source, segment));
      if (repeated) continue;
      for (const int32_t holder : crew->holders(key.second, crew->slices().slice_of(rank_))) {
        if (holder != rank_) stage_.scatter.sends.push_back(transfer(holder, segment));
      }
    }
  }

  [[nodiscard]] bool is_source(const Crew& crew, int32_t worker) const {
    return crew.source(worker, crew.shard_of(rank_)) == rank_;
  }

  static Strided in_resident(const Role& role, const Matrix& matrix, const Tile& tile) {
    Strided place = matrix.locate(tile);
    place.offset += role.resident_offset;
    return place;
  }

  void add_routes(const Role& role) {
    const Job& job = *role.job;
    const ParamPlan& param = plan_.params[job.param];
    const std::optional<Matrix> block =
        job.site->is_distributed() ? block_of(*job.matrix, param.shard_of(rank_)) : std::nullopt;
    add_own_pieces(role, block ? *block : *job.matrix);

    for (const Holding& holding : role.foreign) {
      Segment& segment = theirs_[{role.section, holding.shard}];
      for (const Piece& piece :
           pieces_of(*job.matrix, param.layout->sharding.shards[holding.shard])) {
        const Strided resident = in_resident(role, *job.matrix, piece.tile);
        const Strided wire = segment.take(piece.tile.box);
        if (holding.shard != param.crew->shard_of(rank_)) {
          append_copy(stage_.assemble.routes, piece.tile.box, wire, resident);
        }
        if (job.owner != kEveryHolder)
          append_copy(stage_.split.routes, piece.tile.box, resident, wire);
      }
    }
  }

  void add_own_pieces(const Role& role, const Matrix& matrix) {
    const Job& job = *role.job;
    const ParamPlan& param = plan_.params[job.param];
    const Router router(param, rank_, strides_[job.param]);
    const Route pattern{.rows = job.matrix->rows, .columns = job.matrix->columns};
    // A replica that sends nothing still advances its momentum.
    const bool supplies = role.works || is_source(*param.crew, job.owner);
    for (const Piece& piece : pieces_of(matrix, param.shard_of(rank_))) {
      const Box& box = piece.tile.box;
      const Strided place = role.works ? in_resident(role, matrix, piece.tile)
                                       : mine_[{role.section, job.owner}].take(box);
      router.append(stage_.pack.routes, *piece.part, box,
                    supplies ? std::optional(place) : std::nullopt, pattern);
      router.append_by_head(stage_.unpack.routes, *piece.part, box, place, pattern);
      if (!role.works) continue;
      for (const int32_t peer : role.peers) {
        append_copy(stage_.repeat.routes, box, place, mine_[{role.section, peer}].take(box));
      }
    }
  }

  // The routes of an algorithm that has no matrices, and so no jobs.
  void add_elementwise(int32_t index) {
    switch (static_cast<muon_algorithm_values>(plan_.description->group_of(index).rule.algorithm)) {
      case MUON_ALGORITHM_MUON:
        return;
      case MUON_ALGORITHM_ADAMW:
        return add_shard(stage_.adamw.routes, index);
    }
  }

  void add_shard(std::vector<Route>& routes, int32_t index) const {
    const Router router(plan_.params[index], rank_, strides_[index]);
    for (const Part& part : plan_.params[index].shard_of(rank_).parts) {
      router.append_by_head(routes, part, part.box, std::nullopt);
    }
  }

  const Plan& plan_;
  int32_t rank_;
  const Bucket& bucket_;
  std::span<const TensorStrides> strides_;
  int64_t element_;
  Stage stage_;
  std::vector<CrewSection> sections_;
  Segments mine_;
  Segments theirs_;
};

}  // namespace

Stage make_stage(const Plan& plan, int32_t rank, const Bucket& bucket,
                 std::span<const TensorStrides> strides, int64_t offset) {
  Stage stage = StageBuilder(plan, rank, bucket, strides).build(offset);
  if (stage.theirs.offset + stage.theirs.bytes > offset + plan.shares[rank].stage_bytes) {
    fail(MUON_ERROR_INTERNAL, "bucket '", bucket.name, "' outgrew its planned workspace");
  }
  return stage;
}

void append_scan_routes(std::vector<Route>& routes, const Plan& plan, int32_t rank,
                        const Bucket& bucket, std::span<const TensorStrides> strides) {
  for (const int32_t index : bucket.params) {
    const Index& grad = strides[index].grad;
    const TensorStrides only_grad{grad, grad, grad, grad};
    const Router router(plan.params[index], rank, only_grad);
    for (const Part& part : plan.params[index].shard_of(rank).parts) {
      router.append(routes, part, part.box, std::nullopt);
    }
  }
}

}  // namespace muon

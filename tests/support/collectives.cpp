#include "tests/support/collectives.hpp"

#include <algorithm>
#include <stdexcept>

#include "tests/support/harness.hpp"

namespace muon::test {
namespace {

// The ranks of the sub-mesh through `rank`: those with its coordinates on all the other axes.
std::vector<int> ranks_with(const std::vector<Axis>& axes, SubMesh mesh, int rank) {
  const Names selected = std::exchange(mesh.select, {});
  const MeshPlace own = place_in(axes, mesh, rank);
  std::vector<int> ranks;
  for (int other = 0; other < size_of(axes); ++other) {
    const MeshPlace place = place_in(axes, mesh, other);
    bool inside = true;
    for (size_t i = 0; !selected.empty() && i < place.axes.size(); ++i) {
      inside &= place.coordinates[i] == own.coordinates[i] ||
                std::count(selected.begin(), selected.end(), place.axes[i].name) != 0;
    }
    if (inside) ranks.push_back(other);
  }
  return ranks;
}

// The smallest block that holds all these ranks' shards.
Shard block_around(const Param& param, const std::vector<Axis>& axes,
                   const std::vector<int>& ranks) {
  Box box{0, param.shape, Shape(param.shape.size(), 0)};
  for (const int rank : ranks) {
    for (const int64_t position : shard_of(param, axes, rank).positions) {
      if (position == kNotHeld) continue;
      const Shape index = unravel(position, param.shape);
      for (size_t dim = 0; dim < index.size(); ++dim) {
        box.origin[dim] = std::min(box.origin[dim], index[dim]);
        box.extent[dim] = std::max(box.extent[dim], index[dim] + 1);
      }
    }
  }
  for (size_t dim = 0; dim < box.extent.size(); ++dim) box.extent[dim] -= box.origin[dim];
  return shard_of({.shape = param.shape, .boxes = {box}}, {}, 0);
}

// Small multiples of 1/4, whose sums over eight ranks are exact in every type.
Values exact_values(const Param& param, int index, int rank, int round) {
  Random random{static_cast<uint64_t>(index), static_cast<uint64_t>(rank),
                static_cast<uint64_t>(round)};
  Values values(product(param.shape));
  for (double& value : values) value = random.between(-15, 15) / 4.0;
  return values;
}

void require_elements(const LocalTensor& tensor, const Shard& shard, const Values& global,
                      double tolerance, const std::string& what) {
  Values expected;
  for (const int64_t at : shard.positions) expected.push_back(at == kNotHeld ? 0 : global[at]);
  if (!(relative_error(tensor.read(), expected) <= tolerance)) {
    throw std::runtime_error(what + " is wrong");
  }
}

// One parameter's part in one round.
class Participant {
 public:
  Participant(Rank& rank, int index, int round, const CollectiveOptions& options)
      : rank_(rank),
        param_(rank.scenario.params[index]),
        index_(index),
        round_(round),
        peers_(ranks_with(rank.scenario.axes,
                          options.axes.empty() ? param_.mesh : SubMesh{.select = options.axes},
                          rank.rank)),
        block_(block_around(param_, rank.scenario.axes, peers_)),
        full_weight_(rank.backend, block_, param_.grad_dtype, {}, param_.stride_seed),
        full_grad_(rank.backend, block_, param_.weight_dtype, {}, 2 * param_.stride_seed) {
    rank.local(index, MUON_ROLE_WEIGHT).scatter(weight());
    full_grad_.scatter(exact_values(param_, index, rank.rank, round));
  }

  void describe(std::vector<muon_tensor>& tensors) {
    for (const muon_role role : {MUON_ROLE_WEIGHT, MUON_ROLE_GRAD}) {
      tensors.push_back(rank_.local(index_, role).describe(index_, role));
    }
    tensors.push_back(full_weight_.describe(index_, MUON_ROLE_FULL_WEIGHT));
    tensors.push_back(full_grad_.describe(index_, MUON_ROLE_FULL_GRAD));
  }

  void require_results(const CollectiveOptions& options) {
    require_elements(full_weight_, block_, weight(), 0, param_.name + ": the full weight");
    const bool is_mean = options.reduction == MUON_REDUCE_MEAN;
    Values total(product(param_.shape));
    for (const int peer : peers_) {
      const Values share = exact_values(param_, index_, peer, round_);
      for (size_t i = 0; i < total.size(); ++i) total[i] += share[i];
    }
    for (double& value : total) value /= is_mean ? std::ssize(peers_) : 1;
    const bool is_fp32 = size_of(options.wire) == 4 && size_of(param_.grad_dtype) == 4;
    const double rounding = is_fp32 ? 1e-5 : 2e-2;
    require_elements(rank_.local(index_, MUON_ROLE_GRAD),
                     shard_of(param_, rank_.scenario.axes, rank_.rank), total,
                     is_mean ? rounding : 0, param_.name + ": the reduced gradient");
    if (!full_grad_.is_unchanged() || !rank_.local(index_, MUON_ROLE_WEIGHT).is_unchanged()) {
      throw std::runtime_error(param_.name + ": a source was written");
    }
  }

 private:
  [[nodiscard]] Values weight() const { return exact_values(param_, index_, -1, round_); }

  Rank& rank_;
  const Param& param_;
  int index_;
  int round_;
  std::vector<int> peers_;
  Shard block_;
  LocalTensor full_weight_;
  LocalTensor full_grad_;
};

void run_round(Rank& rank, int round, const CollectiveOptions& options) {
  std::vector<std::unique_ptr<Participant>> participants;
  std::vector<muon_tensor> tensors;
  for (int i = 0; i < rank.desc.num_params; ++i) {
    participants.push_back(std::make_unique<Participant>(rank, i, round, options));
    participants.back()->describe(tensors);
  }
  const Handle<muon_mesh> mesh = derive_mesh(rank.mesh, {.select = options.axes});
  auto desc = initial(muon_collective_desc_init);
  desc.tensors = tensors.data();
  desc.num_tensors = static_cast<int32_t>(tensors.size());
  desc.mesh = mesh.get();
  desc.stream = rank.backend.stream();
  desc.dtype = options.wire;
  desc.reduction = options.reduction;

  std::vector<Handle<muon_request>> requests;
  for (int i = 0; i < rank.info().num_buckets; ++i) {
    for (const auto start : {muon_bucket_unshard, muon_bucket_reduce}) {
      muon_request* request = nullptr;
      check(start(rank.bucket(i).get(), &desc, &request));
      requests.emplace_back(request);
    }
  }
  for (const Handle<muon_request>& request : requests) {
    if (round == 0) check(muon_request_wait(request.get()));
    for (int32_t done = 0; done == 0;) check(muon_request_query(request.get(), 100, &done));
  }
  for (const auto& participant : participants) participant->require_results(options);
}

}  // namespace

std::string verify_collectives(const Scenario& scenario, Backend& backend,
                               const CollectiveOptions& options) {
  try {
    for_each_rank(scenario, backend, [&](Rank& rank) {
      check(rank.create());
      for (int round = 0; round < 2; ++round) run_round(rank, round, options);
    });
  } catch (const std::exception& error) {
    return std::string(error.what()) + "\n" + describe(scenario);
  }
  return "";
}

}  // namespace muon::test

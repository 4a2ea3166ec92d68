// Describes an optimizer's state to src/checkpoint, which saves and loads it.
#include "src/checkpoint/checkpoint.hpp"

#include <algorithm>

#include "src/api/entry.hpp"
#include "src/api/handles.hpp"
#include "src/api/input.hpp"
#include "src/api/structs.hpp"
#include "src/api/tensors.hpp"
#include "src/runtime/agree.hpp"

namespace muon {
namespace {

enum class Direction : uint8_t { kSave, kLoad };

// It is saved as if it were state.
constexpr StateSpec kWeight{.role = MUON_ROLE_WEIGHT, .name = "weight"};

checkpoint::HeldTensor describe_tensor(const Shard& shard, const TensorSet& set,
                                       const StateSpec& state) {
  const Tensor& tensor = set[state.role];
  checkpoint::HeldTensor described{
      .role = state.name, .dtype = tensor.ref.dtype, .optional = state.optional};
  for (const Part& part : shard.parts) {
    if (!tensor.given()) refuse("its ", role_name(state.role), " is missing from the tensors");
    const Strided place = shard.locate(part, part.box, tensor.strides);
    described.blocks.push_back(
        {static_cast<std::byte*>(tensor.ref.data) + place.offset * size_of(tensor.ref.dtype),
         place.strides});
  }
  return described;
}

// For the tensors that are laid out as `like` is, of which none is listed yet.
checkpoint::HeldParam describe_layout(const Optimizer& optimizer, int32_t index,
                                      const StateSpec& like, std::string name) {
  const Plan& plan = *optimizer.plan();
  checkpoint::HeldParam param{.name = std::move(name),
                              .shape = plan.shape_of(index, like),
                              .algorithm = plan.description->algorithm_of(index).name,
                              .replicas = plan.params[index].replicas_of(like, optimizer.rank())};
  for (const Part& part : plan.params[index].shard_of(like, optimizer.rank()).parts) {
    param.boxes.push_back(part.box);
  }
  return param;
}

// State that has a shape of its own is saved as a further parameter, which is added to `params`.
void describe_param(const Optimizer& optimizer, int32_t index, const TensorSet& set,
                    bool with_weight, std::vector<checkpoint::HeldParam>& params) {
  const Description& description = *optimizer.plan()->description;
  const Param& param = description.params[index];
  params[index] = describe_layout(optimizer, index, kWeight, param.name);
  const auto add = [&](const StateSpec& state) {
    const bool apart = state.layout != kWeight.layout;
    if (apart) params.push_back(describe_layout(optimizer, index, state, param.name_of(state)));
    const Shard& shard = optimizer.plan()->params[index].shard_of(state, optimizer.rank());
    (apart ? params.back() : params[index]).tensors.push_back(describe_tensor(shard, set, state));
  };
  description.for_each_state(index, add);
  if (with_weight) add(kWeight);
}

std::vector<checkpoint::HeldParam> describe_params(Optimizer& optimizer,
                                                   const muon_checkpoint_desc& desc,
                                                   Direction direction) {
  const Plan& plan = *optimizer.plan();
  const bool with_weights = (desc.flags & MUON_CHECKPOINT_WEIGHTS) != 0;
  std::vector<muon_role> roles(kEveryState.size());
  std::ranges::transform(kEveryState, roles.begin(), &StateSpec::role);
  if (with_weights) roles.push_back(MUON_ROLE_WEIGHT);
  Wanted wanted{.slots = slots_of(plan)};
  (direction == Direction::kSave ? wanted.read : wanted.written) = roles;

  int32_t culprit = 0;
  std::vector<TensorSet> sets =
      read_tensors(optimizer, desc.tensors, desc.num_tensors, wanted, culprit);
  std::vector<checkpoint::HeldParam> params(plan.params.size());
  const std::vector<int64_t> counts = optimizer.stepper().counts();
  for_each_param(plan, wanted.slots, sets, culprit, [&](int32_t index, TensorSet& set) {
    complete_state(optimizer, index, set, false);
    describe_param(optimizer, index, set, with_weights, params);
    params[index].steps = counts[index];
  });
  return params;
}

checkpoint::Call read_call(Optimizer& optimizer, const muon_checkpoint_desc& desc,
                           Direction direction) {
  read_flags(desc.flags, MUON_CHECKPOINT_WEIGHTS);
  if (desc.path == nullptr || *desc.path == '\0') refuse("the checkpoint's path is empty");
  const Context& context = *optimizer.context();
  checkpoint::Call call{.path = desc.path, .log = context.log};
  if (context.device_kind != MUON_DEVICE_CPU) {
    context.device->synchronize();
    call.device_copy = [&context](void* target, const void* source, int64_t bytes) {
      context.device->copy(target, source, bytes, nullptr);
    };
  }
  call.params = describe_params(optimizer, desc, direction);
  return call;
}

// Only a failing device stops a load once it has begun to write, and the state is then a mixture.
// So it is if the step counts cannot follow the tensors.
void load(Optimizer& optimizer, const checkpoint::Call& call, const checkpoint::Peers& peers) {
  bool written = false;
  try {
    const std::vector<int64_t> counts = checkpoint::load(call, peers);
    written = true;
    optimizer.stepper().set_counts(std::span(counts).first(optimizer.plan()->params.size()));
  } catch (const Error& error) {
    if (written || error.status() == MUON_ERROR_DEVICE) optimizer.failure().raise(error);
    throw;
  } catch (...) {
    if (written) optimizer.failure().raise_current();
    throw;
  }
}

muon_status save_or_load(muon_optimizer* handle, const muon_checkpoint_desc* given,
                         Direction direction) {
  return enter(handle, [&] {
    Optimizer& optimizer = *checked(handle).optimizer;
    const std::scoped_lock lock(optimizer.mutex());
    optimizer.check_usable();
    optimizer.check_between_steps();
    optimizer.check_usable();  // A step that was still queued may have failed.

    Channel* channel = optimizer.channel();
    checkpoint::Call call;
    std::vector<DigestEntry> digest;
    agree(channel, [&] {
      const muon_checkpoint_desc desc = read_struct(given, "muon_checkpoint_desc");
      call = read_call(optimizer, desc, direction);
      digest.push_back(
          {concat(direction == Direction::kSave ? "a save" : "a load",
                  desc.flags != 0 ? " with" : " without", " MUON_CHECKPOINT_WEIGHTS")});
    });
    check_alike(channel, digest);

    const checkpoint::Peers peers{
        optimizer.rank(), [channel](const std::string& own) { return all_gather(channel, own); }};
    if (direction == Direction::kLoad) return load(optimizer, call, peers);
    checkpoint::save(call, peers);
  });
}

}  // namespace
}  // namespace muon

muon_status muon_optimizer_save(muon_optimizer* optimizer, const muon_checkpoint_desc* desc) {
  return muon::save_or_load(optimizer, desc, muon::Direction::kSave);
}

muon_status muon_optimizer_load(muon_optimizer* optimizer, const muon_checkpoint_desc* desc) {
  return muon::save_or_load(optimizer, desc, muon::Direction::kLoad);
}

#include "tests/faults/fuzz/descriptions.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>

namespace muon::fuzz {
namespace {

using Shape = std::vector<int64_t>;

int64_t elements_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

const int64_t* numbers(Input& input, Shape values) {
  for (int64_t& value : values) value = input.field(value);
  return input.array(values);
}

const int32_t* indices(Input& input, std::vector<int32_t> values) {
  for (int32_t& value : values) value = input.field(value);
  return input.array(values);
}

const char* text(Input& input, const std::string& value) {
  return input.name(input.keep(std::vector<char>(value.c_str(), value.c_str() + value.size() + 1)));
}

muon_mesh_info info_of(const muon_mesh* mesh) {
  muon_mesh_info info;
  muon_mesh_info_init(&info, sizeof info);
  info.size = 1;
  if (mesh != nullptr) muon_mesh_get_info(mesh, &info);
  return info;
}

// `parts` + 1 ascending numbers from 0 to `total`.
Shape random_cuts(Input& input, int64_t total, int32_t parts) {
  Shape cuts = {0, total};
  for (int32_t i = 1; i < parts; ++i) cuts.push_back(total * input.below(9) / 8);
  std::sort(cuts.begin(), cuts.end());
  return cuts;
}

muon_placement random_placement(Input& input, const Shape& shape, int32_t axis_size) {
  auto placement = initial(input, muon_placement_init);
  const auto ndim = static_cast<int32_t>(shape.size());
  const int32_t kind = input.pick({0, 1, 1, 1, 1, 2, 3, 4});
  placement.kind = input.field(kind);
  placement.dim = input.field(input.between(-ndim, std::max(ndim - 1, 0)));
  if (kind == MUON_PLACEMENT_STRIDED_SHARD)
    placement.split_factor = input.field(input.between(1, 3));
  if (kind == MUON_PLACEMENT_OWNED) placement.owner = input.field(input.below(axis_size));
  if (kind == MUON_PLACEMENT_FLAT) {
    placement.cuts = numbers(input, random_cuts(input, elements_of(shape), axis_size));
    placement.num_cuts = input.length(axis_size + 1);
  }
  return placement;
}

void add_boxes(Input& input, const Shape& shape, int32_t num_ranks, muon_param_desc& param) {
  const int32_t dim = input.below(static_cast<int32_t>(shape.size()));
  const Shape cuts = random_cuts(input, shape[dim], num_ranks);
  std::vector<muon_box> boxes;
  for (int32_t rank = 0; rank < num_ranks; ++rank) {
    Shape origin(shape.size());
    Shape extent = shape;
    origin[dim] = cuts[rank];
    extent[dim] = cuts[rank + 1] - cuts[rank];
    muon_box& box = boxes.emplace_back(initial(input, muon_box_init));
    box.rank = input.field(rank);
    box.origin = numbers(input, origin);
    box.extent = numbers(input, extent);
    if (input.one_in(4)) box.local_origin = numbers(input, Shape(shape.size(), input.below(2)));
  }
  param.boxes = input.array(boxes);
  param.num_boxes = input.length(boxes.size());
}

const muon_view* random_view(Input& input, const Shape& shape) {
  auto view = initial(input, muon_view_init);
  const auto ndim = static_cast<int32_t>(shape.size());
  const int32_t output = input.below(ndim);
  view.output_axes = indices(input, {input.one_in(2) ? output : output - ndim});
  view.num_output_axes = input.length(1);
  if (ndim > 2 && input.one_in(2)) {
    view.batch_axes = indices(input, {(output + 1) % ndim});
    view.num_batch_axes = input.length(1);
  }
  if (input.one_in(4)) {
    view.input_axes = indices(input, {(output + ndim - 1) % ndim});
    view.num_input_axes = input.length(1);
  }
  const int64_t rows = shape[output];
  if (input.one_in(3) && rows >= 4) {
    view.sections = numbers(input, {rows - 2, 2});
    view.num_sections = input.length(2);
    view.query_groups = input.field(rows % 2 == 0 ? input.below(3) : 0);
  } else if (input.one_in(3)) {
    view.heads = input.field(rows % 2 == 0 ? 2 : 1);
  }
  return input.array(std::vector{view});
}

const muon_attention* random_attention(Input& input) {
  auto attention = initial(input, muon_attention_init);
  attention.kind = input.field(input.below(4));
  attention.query_heads = input.field(2);
  attention.key_heads = input.field(input.below(3));
  attention.head_size = input.field(int64_t{input.between(1, 3)});
  return input.array(std::vector{attention});
}

int32_t random_strategy(Input& input) { return input.field(input.pick({0, 0, 0, 0, 2, 4, 5, 6})); }

muon_param_desc random_param(Input& input, const muon_mesh* mesh, const muon_mesh* relative,
                             int32_t index) {
  auto param = initial(input, muon_param_desc_init);
  Shape shape(input.pick({2, 2, 2, 2, 3, 4, 1, 0}));
  for (int64_t& size : shape) size = input.pick({4, 6, 8, 1, 2, 3, 5, 4, 6, 12});
  param.ndim = input.length(shape.size());
  param.shape = numbers(input, shape);
  param.name = text(input, "p" + std::to_string(index));
  param.mesh = input.one_in(4) ? relative : nullptr;
  const muon_mesh_info info = info_of(param.mesh != nullptr ? param.mesh : mesh);
  if (!shape.empty() && input.one_in(6)) {
    add_boxes(input, shape, info.size, param);
  } else if (!shape.empty()) {
    std::vector<muon_placement> placements;
    placements.reserve(info.num_axes);
    for (int32_t axis = 0; axis < info.num_axes; ++axis) {
      placements.push_back(random_placement(input, shape, info.axis_sizes[axis]));
    }
    param.placements = input.array(placements);
    param.num_placements = input.length(placements.size());
  }
  if (shape.size() > 2 || (shape.size() == 2 && input.one_in(2)))
    param.view = random_view(input, shape);
  if (input.one_in(12)) param.attention = random_attention(input);
  param.group = input.field(shape.size() < 2 || input.one_in(6) ? 1 : 0);
  param.state_dtype = input.field(input.below(4));
  param.strategy = random_strategy(input);
  param.flags = input.field(input.pick({0, 0, 0, 0, 1, 4, 5, 0, 0, 2, 8, 16, 18, 12}));
  return param;
}

muon_bucket_desc random_bucket(Input& input, const char* pattern) {
  auto bucket = initial(input, muon_bucket_desc_init);
  bucket.patterns = input.array(std::vector{input.name(pattern)});
  bucket.num_patterns = input.length(1);
  if (input.one_in(2)) bucket.name = input.name(pattern);
  if (input.one_in(3)) bucket.owners = indices(input, {input.between(-1, 1)});
  if (input.one_in(4)) {
    bucket.axis_names = input.array(std::vector{input.name(input.pick(kAxisNames))});
    bucket.num_axes = input.length(1);
  }
  bucket.owner_policy = input.field(input.below(2));
  bucket.max_bytes = input.field(input.pick<int64_t>({0, 1, 100}));
  bucket.strategy = random_strategy(input);
  return bucket;
}

std::vector<muon_group_desc> presets_of_kind(bool elementwise) {
  std::vector<muon_group_desc> groups;
  muon_group_desc group;
  for (int32_t i = 0; muon_group_desc_init_preset(&group, sizeof group, i) == MUON_OK; ++i) {
    muon_algorithm_info info{.struct_size = sizeof info};
    muon_algorithm_get_info(group.algorithm, &info);
    if ((info.has_matrices == 0) == elementwise) groups.push_back(group);
  }
  return groups;
}

// The shape that this rank must give a tensor of that role.
Shape shape_of(const muon_optimizer* optimizer, int32_t param, const muon_param_info& info,
               muon_role role) {
  if (role == MUON_ROLE_LOGITS) return {2};
  if (role == MUON_ROLE_FULL_WEIGHT || role == MUON_ROLE_FULL_GRAD) {
    return {info.shape, info.shape + info.ndim};
  }
  for (int32_t i = 0; i < info.num_states; ++i) {
    muon_state_info state{.struct_size = sizeof state};
    if (muon_optimizer_get_state_info(optimizer, param, i, &state) == MUON_OK &&
        state.role == role) {
      return {state.local_shape, state.local_shape + state.local_ndim};
    }
  }
  return {info.local_shape, info.local_shape + info.local_ndim};
}

}  // namespace

muon_group_desc random_group(Input& input, bool elementwise) {
  const std::vector<muon_group_desc> presets = presets_of_kind(elementwise);
  // A step's groups must keep their algorithms, so the first preset is the usual one.
  const auto count = static_cast<int32_t>(presets.size());
  muon_group_desc group = presets[input.one_in(2) ? input.below(count) : 0];
  if (input.one_in(4)) group.cautious = 1;
  if (!elementwise && input.one_in(2)) {
    group.table = input.below(MUON_TABLE_POLAR_SWITCH + 1);
    group.ns_steps = input.between(1, 7);
    group.preconditioning = input.below(4);
    group.adaptive = input.below(2);
    group.ns_form = input.below(2);
    group.decay = input.below(3);
    group.qk_threshold = input.below(2);
  }
  if (!elementwise && input.one_in(3)) {
    group.norm_factor = input.pick({0.0, 1.02, 0.5});
    group.variance_eps = input.pick({1e-8, 0.0});
    group.fraction = input.pick({0.25, 1.0, 1e-9});
    group.variance_guard = input.below(2);
    group.neurons = input.below(2);
    group.balance_rows = input.below(2);
    group.renormalize = input.below(2);
  }
  if (group.table == MUON_TABLE_CUSTOM) {
    group.coefficients = input.array(std::vector{input.field(1.5), input.field(-0.5), 0.0});
    group.num_coefficient_rows = input.length(1);
  }
  for (double* value : {&group.lr, &group.weight_decay, &group.momentum, &group.beta2, &group.eps,
                        &group.scale_factor, &group.qk_threshold, &group.safety_factor,
                        &group.norm_factor, &group.variance_eps, &group.fraction}) {
    *value = input.field(*value);
  }
  for (int32_t* value :
       {&group.algorithm, &group.table, &group.ns_steps, &group.momentum_form, &group.norm,
        &group.scale, &group.decay, &group.preconditioning, &group.ns_form, &group.cautious,
        &group.variance_guard, &group.neurons, &group.balance_rows, &group.renormalize}) {
    *value = input.field(*value);
  }
  return group;
}

muon_optimizer_desc random_optimizer(Input& input, const muon_mesh* mesh, const muon_mesh* relative,
                                     int32_t first_param) {
  auto desc = initial(input, muon_optimizer_desc_init);
  desc.bucket_bytes = input.field(input.pick<int64_t>({0, 1, 200}));
  desc.max_workspace_bytes = input.field(input.pick<int64_t>({0, 0, 0, 1 << 20, 1 << 14}));
  desc.precision = input.field(input.pick({0, 0, 1, 1, 2, 3}));
  desc.owner_policy = input.field(input.below(2));
  desc.flags = input.field(input.pick({0, 0, 0, 2, 1}));
  desc.rounding_seed = input.field(int64_t{0});
  std::vector<muon_param_desc> params(input.between(1, 4));
  for (muon_param_desc& param : params) param = random_param(input, mesh, relative, first_param++);
  desc.params = input.array(params);
  desc.num_params = input.length(params.size());
  if (input.one_in(3)) {
    std::vector<muon_bucket_desc> buckets = {random_bucket(input, "p*[!13]")};
    if (params.size() > 1) buckets.push_back(random_bucket(input, "?[13]"));
    desc.buckets = input.array(buckets);
    desc.num_buckets = input.length(buckets.size());
  }
  desc.groups = input.array(std::vector{random_group(input, false), random_group(input, true)});
  desc.num_groups = input.length(2);
  return desc;
}

muon_tensor random_tensor(Input& input, int32_t param, muon_role role, Shape shape,
                          int32_t layout) {
  auto tensor = initial(input, muon_tensor_init);
  const bool half = layout % 4 >= 2 && role != MUON_ROLE_MASTER && role != MUON_ROLE_LOGITS;
  const bool column_major = layout / 4 % 2 == 1;
  const bool reversed = layout / 8 % 2 == 1 && role != MUON_ROLE_LOGITS;
  const int64_t count = elements_of(shape);
  const int64_t element = half ? 2 : 4;
  // As any of the three types, this byte makes a modest number; one layout makes NaNs instead.
  std::vector<uint8_t> bytes(count * element, layout == 255 ? 0xFF : 0x3C);
  for (int64_t i = 0; i < count; ++i) bytes[i * element + element - 2] = i * 37 + layout;

  Shape strides(shape.size());
  int64_t stride = reversed ? -1 : 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    const size_t dim = column_major ? i : shape.size() - 1 - i;
    strides[dim] = stride;
    stride *= shape[dim];
  }
  tensor.param = input.field(param);
  tensor.role = input.field(role);
  tensor.dtype = half ? layout % 4 : MUON_DTYPE_F32;
  uint8_t* data = input.keep(bytes);
  tensor.data = input.pointer(reversed && count > 0 ? data + (count - 1) * element : data);
  // The shape is never left out, since only it keeps a spoiled index or role within the memory.
  tensor.shape = input.keep(shape.empty() ? Shape{1} : shape);
  tensor.strides = input.keep(strides);
  tensor.ndim = static_cast<int32_t>(shape.size());
  tensor.reserved = input.field(0);
  return tensor;
}

std::vector<muon_tensor> random_tensors(Input& input, muon_optimizer* optimizer,
                                        const std::vector<muon_role>& roles) {
  // Drawn first, since ranks differ in what they hold, or may have no optimizer left.
  int32_t layout = input.below(256);
  const int32_t change = input.below(256);
  muon_optimizer_info totals;
  muon_optimizer_info_init(&totals, sizeof totals);
  muon_optimizer_get_info(optimizer, &totals);
  std::vector<muon_tensor> tensors;
  for (int32_t param = 0; param < totals.num_params; ++param) {
    muon_param_info info;
    muon_param_info_init(&info, sizeof info);
    if (muon_optimizer_get_param_info(optimizer, param, &info) != MUON_OK) continue;
    for (const muon_role role : roles) {
      const Shape shape = shape_of(optimizer, param, info, role);
      tensors.push_back(random_tensor(input, param, role, shape, layout));
      layout = (layout + change) % 256;
    }
  }
  return tensors;
}

}  // namespace muon::fuzz

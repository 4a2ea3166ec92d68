#include "src/layout/placement.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "src/base/numbers.hpp"

namespace muon {
namespace {

// Consecutive global indices along one dimension. A list of runs is in local order.
struct Run {
  int64_t start;
  int64_t length;
};
using Runs = std::vector<Run>;

int64_t length_of(const Runs& runs) {
  int64_t length = 0;
  for (const Run& run : runs) length += run.length;
  return length;
}

// Chunk `index` of `count`, in the way of torch.chunk.
Run chunk_of(const Run& whole, int64_t index, int64_t count) {
  const int64_t size = ceil_div(whole.length, count);
  const int64_t begin = std::min(index * size, whole.length);
  return {whole.start + begin, std::min(size, whole.length - begin)};
}

// Cuts the local indices of `runs` into `parts`, and joins chunk `index` of `count` of each.
Runs shard_runs(const Runs& runs, int64_t parts, int64_t index, int64_t count) {
  const Run all{0, length_of(runs)};
  Runs kept;
  auto run = runs.begin();
  int64_t run_begin = 0;
  for (int64_t part = 0; part < std::min(parts, all.length); ++part) {
    for (Run wanted = chunk_of(chunk_of(all, part, parts), index, count); wanted.length > 0;) {
      while (run_begin + run->length <= wanted.start) run_begin += (run++)->length;
      const int64_t skipped = wanted.start - run_begin;
      const Run taken{run->start + skipped, std::min(wanted.length, run->length - skipped)};
      if (!kept.empty() && kept.back().start + kept.back().length == taken.start) {
        kept.back().length += taken.length;
      } else {
        kept.push_back(taken);
      }
      wanted = {wanted.start + taken.length, wanted.length - taken.length};
    }
  }
  return kept;
}

std::vector<Part> product_of(const std::vector<Runs>& dims) {
  std::vector<Part> parts = {{.box = {.ndim = count_of(dims)}}};
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (parts.size() * dims[dim].size() > MUON_MAX_BOXES) {
      refuse("the placements cut a shard into more than ", int32_t{MUON_MAX_BOXES}, " boxes");
    }
    std::vector<Part> expanded;
    for (Part part : parts) {
      for (const Run& run : dims[dim]) {
        part.box.origin[dim] = run.start;
        part.box.extent[dim] = run.length;
        if (run.length > 0) expanded.push_back(part);
        part.local[dim] += run.length;
      }
    }
    parts = std::move(expanded);
  }
  return parts;
}

Box local_box(const Part& part) { return {part.box.ndim, part.local, part.box.extent}; }

void take_flat_range(Shard& shard, const Placement& flat, int32_t index) {
  const int64_t elements = whole_box(shard.local_shape).elements();
  if (flat.cuts.back() != elements) {
    refuse("the flat cuts end at ", flat.cuts.back(), ", but there are ", elements,
           " elements to cut");
  }
  std::vector<int32_t> dims(shard.local_shape.size());
  std::iota(dims.begin(), dims.end(), 0);
  const int64_t begin = flat.cuts[index];
  const int64_t end = flat.cuts[index + 1];

  std::vector<Part> parts;
  for (const Box& range : boxes_of_range(whole_box(shard.local_shape), dims, begin, end)) {
    for (const Part& part : shard.parts) {
      const auto kept = intersect(range, local_box(part));
      if (!kept) continue;
      Part& added = parts.emplace_back(Part{*kept, kept->origin});
      for (const int32_t dim : dims)
        added.box.origin[dim] += part.box.origin[dim] - part.local[dim];
    }
  }
  shard.parts = std::move(parts);
  shard.flat = true;
  shard.flat_begin = begin;
  shard.unflat_shape = std::exchange(shard.local_shape, {end - begin});
}

void count_elements(Shard& shard) {
  for (const Part& part : shard.parts) shard.elements += part.box.elements();
}

Shard shard_at(const Shape& shape, std::span<const Axis> axes,
               std::span<const Placement> placements, const std::vector<int32_t>& coordinates) {
  std::vector<Runs> dims;
  for (const int64_t size : shape) dims.push_back({{0, size}});
  bool held = true;
  for (size_t axis = 0; axis < placements.size(); ++axis) {
    const Placement& placement = placements[axis];
    const auto cut = [&](int64_t parts) {
      Runs& runs = dims[checked_dim(placement.dim, count_of(shape))];
      runs = shard_runs(runs, parts, coordinates[axis], axes[axis].size);
    };
    switch (static_cast<muon_placement_values>(placement.kind)) {
      case MUON_PLACEMENT_SHARD:
        cut(1);
        break;
      case MUON_PLACEMENT_STRIDED_SHARD:
        cut(placement.split_factor);
        break;
      case MUON_PLACEMENT_OWNED:
        held = held && coordinates[axis] == placement.owner;
        break;
      case MUON_PLACEMENT_REPLICATE:
      case MUON_PLACEMENT_FLAT:  // It applies last, to what the other axes leave.
        break;
    }
  }

  Shard shard;
  if (!held) {
    shard.local_shape.assign(std::max<size_t>(shape.size(), 1), 0);
    return shard;
  }
  shard.parts = product_of(dims);
  for (const Runs& runs : dims) shard.local_shape.push_back(length_of(runs));
  const auto flat = std::ranges::find(placements, MUON_PLACEMENT_FLAT, &Placement::kind);
  if (flat != placements.end())
    take_flat_range(shard, *flat, coordinates[flat - placements.begin()]);
  count_elements(shard);
  return shard;
}

void check_placement(const Placement& placement, const Axis& axis, int32_t ndim) {
  switch (placement.kind) {
    case MUON_PLACEMENT_REPLICATE:
      return;
    case MUON_PLACEMENT_STRIDED_SHARD:
      if (placement.split_factor < 1 || placement.split_factor > MUON_MAX_BOXES) {
        refuse("the split factor is ", placement.split_factor, "; it must be 1 to ",
               int32_t{MUON_MAX_BOXES});
      }
      [[fallthrough]];
    case MUON_PLACEMENT_SHARD:
      checked_dim(placement.dim, ndim);
      return;
    case MUON_PLACEMENT_OWNED:
      if (placement.owner < 0 || placement.owner >= axis.size) {
        refuse("owner ", placement.owner, " is out of range for its ", axis.size, " ranks");
      }
      return;
    case MUON_PLACEMENT_FLAT:
      if (count_of(placement.cuts) != axis.size + 1) {
        refuse(axis.size, " ranks need ", axis.size + 1, " flat cuts, not ", placement.cuts.size());
      }
      if (placement.cuts.front() != 0 || !std::ranges::is_sorted(placement.cuts)) {
        refuse("the flat cuts must ascend from 0");
      }
      return;
    default:
      refuse("unknown placement kind ", placement.kind);
  }
}

void check_inside(const Part& part, const Shape& shape) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const int64_t origin = part.box.origin[dim];
    const int64_t extent = part.box.extent[dim];
    if (origin < 0 || extent < 0 || extent > shape[dim] - origin) {
      refuse("a box of ", extent, " elements from ", origin, " lies outside dimension ", dim,
             " of ", shape);
    }
    if (part.local[dim] < 0 || part.local[dim] > kMaxElements) {
      refuse("a box has the local origin ", part.local[dim]);
    }
  }
}

Shard shard_of_parts(const std::vector<Part>& parts, size_t ndim) {
  Shard shard{.parts = parts, .local_shape = Shape(parts.empty() && ndim == 0 ? 1 : ndim)};
  std::vector<Box> local_boxes;
  for (const Part& part : parts) {
    local_boxes.push_back(local_box(part));
    for (size_t dim = 0; dim < ndim; ++dim) {
      shard.local_shape[dim] =
          std::max(shard.local_shape[dim], part.local[dim] + part.box.extent[dim]);
    }
  }
  checked_elements(shard.local_shape);
  if (any_overlap(std::move(local_boxes))) {
    refuse("two boxes of one rank overlap in its local tensor; give them different local origins");
  }
  count_elements(shard);
  return shard;
}

}  // namespace

Strided Shard::locate(const Part& part, const Box& box, const Index& strides) const {
  Strided place{.strides = strides};
  if (flat) {
    place = {-flat_begin * strides[0], dense_strides(unflat_shape)};
    for (int64_t& stride : place.strides) stride *= strides[0];
  }
  for (int32_t dim = 0; dim < box.ndim; ++dim) {
    place.offset += (part.local[dim] + box.origin[dim] - part.box.origin[dim]) * place.strides[dim];
  }
  return place;
}

Sharding lower_placements(const Shape& shape, std::span<const Axis> axes,
                          std::span<const Placement> placements) {
  if (!placements.empty() && placements.size() != axes.size()) {
    refuse(placements.size(), " placements, but the mesh (", describe(axes), ") has ", axes.size(),
           " axes; give one for each");
  }
  for (size_t axis = 0; axis < placements.size(); ++axis) {
    about(concat("on mesh axis '", axes[axis].name, "'"),
          [&] { check_placement(placements[axis], axes[axis], count_of(shape)); });
  }
  if (std::ranges::count(placements, MUON_PLACEMENT_FLAT, &Placement::kind) > 1) {
    refuse("only one mesh axis can be flat; flatten those axes into one");
  }

  // A shard's number is its row-major position along the axes that don't replicate. Each number
  // first occurs in order, where the replicating coordinates are zero.
  Sharding sharding;
  const int32_t size = checked_size(axes);
  for (int32_t position = 0; position < size; ++position) {
    const std::vector<int32_t> coordinates = coordinates_of(axes, position);
    int32_t number = 0;
    for (size_t axis = 0; axis < placements.size(); ++axis) {
      if (placements[axis].kind == MUON_PLACEMENT_REPLICATE) continue;
      number = number * axes[axis].size + coordinates[axis];
    }
    if (number == count_of(sharding.shards)) {
      sharding.shards.push_back(shard_at(shape, axes, placements, coordinates));
    }
    sharding.shard_at.push_back(number);
  }
  return sharding;
}

Sharding lower_boxes(const Shape& shape, int32_t mesh_size, std::span<const HeldPart> parts) {
  std::vector<std::vector<Part>> held(mesh_size);
  for (const auto& [rank, part] : parts) {
    if (rank < 0 || rank >= mesh_size) {
      refuse("a box is held by rank ", rank, ", but the mesh has ", mesh_size, " ranks");
    }
    check_inside(part, shape);
    if (part.box.elements() > 0) held[rank].push_back(part);
  }

  Sharding sharding;
  std::map<std::vector<Part>, int32_t> numbers;
  std::vector<Box> boxes;
  int64_t elements = 0;
  for (std::vector<Part>& own : held) {
    std::ranges::sort(own);
    const int32_t next = count_of(sharding.shards);
    // Ranks that hold nothing are not each other's replicas.
    const int32_t number = own.empty() ? next : numbers.try_emplace(own, next).first->second;
    if (number == next) {
      elements += sharding.shards.emplace_back(shard_of_parts(own, shape.size())).elements;
      for (const Part& part : own) boxes.push_back(part.box);
    }
    sharding.shard_at.push_back(number);
  }
  if (any_overlap(std::move(boxes))) {
    refuse("boxes overlap; two ranks must hold either the same boxes or disjoint ones");
  }
  if (elements != checked_elements(shape)) {
    refuse("the boxes cover ", elements, " of the ", checked_elements(shape),
           " elements; list every rank's boxes");
  }
  return sharding;
}

}  // namespace muon

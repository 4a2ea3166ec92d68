// Placements, and the boxes that they lower to.
#pragma once

#include <muon.h>

#include <cstdint>
#include <span>
#include <vector>

#include "src/layout/box.hpp"
#include "src/layout/grid.hpp"

namespace muon {

struct Placement {
  int32_t kind = MUON_PLACEMENT_REPLICATE;
  int32_t dim = 0;
  int32_t split_factor = 0;
  int32_t owner = 0;
  std::vector<int64_t> cuts;
};

// A box of the global tensor, and where its first element is in the holder's local tensor.
struct Part {
  Box box;
  Index local{};

  auto operator<=>(const Part&) const = default;
};

// Element i of a box is at `offset` plus the sum of i times `strides`.
struct Strided {
  int64_t offset = 0;
  Index strides{};
};

// What one rank holds, and with it each of its replicas.
struct Shard {
  std::vector<Part> parts;  // None is empty.
  Shape local_shape;
  int64_t elements = 0;
  // A flat range is a 1-D local tensor: a dense tensor of `unflat_shape`, from `flat_begin` on. The
  // parts' local indices refer to that tensor.
  bool flat = false;
  Shape unflat_shape;
  int64_t flat_begin = 0;

  // Where `box`, which lies inside `part`, is in a local tensor that has these strides.
  [[nodiscard]] Strided locate(const Part& part, const Box& box, const Index& strides) const;
};

// Together the shards hold each element once. Several of them may be empty.
struct Sharding {
  std::vector<Shard> shards;
  std::vector<int32_t> shard_at;  // For each position in the mesh.
};

// No placements at all mean replication.
Sharding lower_placements(const Shape& shape, std::span<const Axis> axes,
                          std::span<const Placement> placements);

struct HeldPart {
  int32_t rank = 0;
  Part part;
};

Sharding lower_boxes(const Shape& shape, int32_t mesh_size, std::span<const HeldPart> parts);

}  // namespace muon

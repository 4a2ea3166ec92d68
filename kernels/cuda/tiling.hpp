// Cuts a strided block into tiles, one for each thread block. A tile's sides are powers of two, so
// a thread finds its chunks with shifts alone.
#pragma once

#include "kernels/cuda/chunk.hpp"

namespace muon::cuda {

struct Tiling {
  int64_t extent[kRouteDims] = {};
  uint32_t tiles[kRouteDims] = {};
  uint8_t bits[kRouteDims] = {};  // log2 of a tile's sides; the last side counts chunks.
  // Consecutive threads take 2^run_bits chunks of a row, then go on to the next row. Where an
  // operand is transposed, a warp so covers 16 x 16 elements: whole 32-byte sectors either way.
  uint8_t run_bits = 0;

  [[nodiscard]] MUON_HOST_DEVICE int64_t count() const {
    return int64_t{tiles[0]} * tiles[1] * tiles[2] * tiles[3];
  }
};

// Tiles of at most 2^budget chunks. `crossed`: an operand is dense along dimension 2, not the last.
inline Tiling tiling_of(const int64_t (&extent)[kRouteDims], int budget, bool crossed) {
  constexpr int kCrossedRowBits = 6;
  const int64_t sides[] = {extent[0], extent[1], extent[2], (extent[3] + kChunk - 1) / kChunk};
  Tiling tiling;
  const auto grow = [&](int dim, int limit) {
    uint8_t& bits = tiling.bits[dim];
    for (; budget > 0 && bits < limit && int64_t{1} << bits < sides[dim]; --budget) ++bits;
  };
  if (crossed) grow(2, kCrossedRowBits);
  for (int dim = kRouteDims - 1; dim >= 0; --dim) {
    grow(dim, 31);
    const int64_t side = int64_t{1} << tiling.bits[dim];
    tiling.extent[dim] = extent[dim];
    tiling.tiles[dim] = static_cast<uint32_t>((sides[dim] + side - 1) / side);
  }
  tiling.run_bits = crossed && tiling.bits[3] > 1 ? 1 : tiling.bits[3];
  return tiling;
}

// Where a tile starts, in elements.
struct Corner {
  int64_t index[kRouteDims];
};

MUON_DEVICE Corner corner_of(const Tiling& tiling, uint32_t tile) {
  Corner corner;
  MUON_UNROLL
  for (int dim = kRouteDims - 1; dim >= 0; --dim) {
    corner.index[dim] = int64_t{tile % tiling.tiles[dim]} << tiling.bits[dim];
    tile /= tiling.tiles[dim];
  }
  corner.index[3] *= kChunk;
  return corner;
}

// How many of a chunk's elements lie within `left`, which may be negative.
MUON_DEVICE int chunk_count(int64_t left) {
  if (left <= 0) return 0;
  return left < kChunk ? static_cast<int>(left) : kChunk;
}

// Calls `body(place)` for each of a thread's chunks in a tile.
template <typename Body>
MUON_DEVICE void for_chunks(const Tiling& tiling, const Corner& corner, int thread,
                            const Body& body) {
  const int items = 1 << (tiling.bits[0] + tiling.bits[1] + tiling.bits[2] + tiling.bits[3]);
  MUON_NO_UNROLL
  for (int item = thread; item < items; item += kThreads) {
#ifdef __CUDA_ARCH__
    // Keeps the operands' descriptions in shared memory. Hoisted out of the loop, they would take
    // so many registers that few blocks could be resident.
    asm volatile("" ::: "memory");
#endif
    int rest = item;
    const auto take = [&rest](int bits) {
      const int field = rest & ((1 << bits) - 1);
      rest >>= bits;
      return field;
    };
    Place place;
    int chunk = take(tiling.run_bits);
    place.index[2] = corner.index[2] + take(tiling.bits[2]);
    chunk |= take(tiling.bits[3] - tiling.run_bits) << tiling.run_bits;
    place.index[3] = corner.index[3] + chunk * kChunk;
    place.index[1] = corner.index[1] + take(tiling.bits[1]);
    place.index[0] = corner.index[0] + rest;
    place.count = chunk_count(tiling.extent[3] - place.index[3]);
    if (place.count > 0 && place.index[2] < tiling.extent[2] && place.index[1] < tiling.extent[1] &&
        place.index[0] < tiling.extent[0]) {
      body(place);
    }
  }
}

// A block's tile of one route.
struct Tile {
  Tiling tiling;
  Corner corner;
};

// Routes of any sizes as one grid. Route i has the tiles from first_tile[i] up to the next route's.
template <typename AnyRoute>
struct RouteTable {
  const AnyRoute* routes = nullptr;
  const Tiling* tilings = nullptr;
  const uint32_t* first_tile = nullptr;
  int32_t count = 0;

  // The route that `index` falls in, and its tile.
  MUON_DEVICE AnyRoute find(uint32_t index, Tile& tile) const {
    int32_t low = 0;
    for (int32_t high = count; high - low > 1;) {
      const int32_t middle = low + (high - low) / 2;
      if (load(first_tile + middle) <= index) {
        low = middle;
      } else {
        high = middle;
      }
    }
    tile.tiling = load(tilings + low);
    tile.corner = corner_of(tile.tiling, index - load(first_tile + low));
    return load(routes + low);
  }
};

}  // namespace muon::cuda

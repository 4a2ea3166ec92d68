// The parts of the symmetric product that need no tensor core, and that tests run on the host:
// which tiles each block computes, and how a warp stores its share of one.
#pragma once

#include "kernels/cuda/matrix_kernels.hpp"

namespace muon::cuda::hopper {

// A block computes 128 rows of a square tile. For wider tiles, blocks form a cluster, whose members
// share the loads of the right factor. A block's rows go to eight warps.
inline constexpr int kBlockRows = 128;
inline constexpr int kWarpRows = 16;
inline constexpr int kWarpLanes = 32;

struct BlockTile {
  int32_t row;     // In units of kBlockRows.
  int32_t column;  // In units of the width.
  int32_t lane;
};

// Hands the lower tiles of all matrices to the clusters in turn.
struct TileMap {
  uint32_t per_lane = 0;
  uint32_t count = 0;
  uint32_t cluster_blocks = 1;
  uint32_t clusters = 0;

  static TileMap of(int64_t n, int64_t lanes, int width, int multiprocessors) {
    const int64_t side = (n + width - 1) / width;
    TileMap map;
    map.per_lane = static_cast<uint32_t>(side * (side + 1) / 2);
    map.count = static_cast<uint32_t>(map.per_lane * lanes);
    map.cluster_blocks = width / kBlockRows;
    const uint32_t resident = multiprocessors / map.cluster_blocks;
    map.clusters = map.count < resident ? map.count : resident;
    return map;
  }

  [[nodiscard]] uint32_t blocks() const { return clusters * cluster_blocks; }

  template <typename Body>
  MUON_DEVICE void for_tiles(uint32_t block, const Body& body) const {
    MUON_NO_UNROLL
    for (uint32_t index = block / cluster_blocks; index < count; index += clusters) {
      uint32_t row = 0;
      uint32_t column = index % per_lane;
      while (column > row) column -= ++row;
      body(BlockTile{static_cast<int32_t>(row * cluster_blocks + block % cluster_blocks),
                     static_cast<int32_t>(column), static_cast<int32_t>(index / per_lane)});
    }
  }
};

// Where wgmma leaves accumulator `index` of a warp's lane, within the warp's rows.
MUON_HOST_DEVICE constexpr int accumulator_row(int lane, int index) {
  return lane / 4 + index / 2 % 2 * 8;
}

MUON_HOST_DEVICE constexpr int accumulator_column(int lane, int index) {
  return index / 4 * 8 + lane % 4 * 2 + index % 2;
}

// A warp passes its accumulators through shared memory, 32 columns at a time, so that it can read C
// and write both images in 16-byte accesses. The padding spreads a column over the banks.
struct alignas(16) Slab {
  static constexpr int kColumns = 32;
  float value[kWarpRows][kColumns + 4];
};

// target = alpha accumulators + beta addend, for a warp's rows of a tile. Works in 8 x 8 blocks:
// one below the diagonal is stored twice, and one on it once, from its lower half.
//
// `warp.each(body)` calls `body(lane)` on each lane and ends in a barrier. `Warp::Private<T>` holds
// a T for each lane.
template <int kWidth, Dtype kDtype>
class Epilogue {
 public:
  MUON_DEVICE Epilogue(const Product& product, const BlockTile& tile, int warp_index)
      : product_(product),
        lane_offset_(tile.lane * product.target.lane_bytes),
        first_row_(tile.row * kBlockRows + warp_index * kWarpRows),
        first_column_(tile.column * kWidth) {}

  template <typename Warp, typename Accumulator>
  MUON_DEVICE void run(Warp& warp, Slab& slab, const Accumulator& accumulator) const {
    if (first_row_ >= product_.n) return;
    typename Warp::template Private<Addends> addends;
    warp.each([&](int lane) { fetch_addends(lane, addends[lane]); });
    MUON_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (first_column_ + part * Slab::kColumns >= first_row_ + kWarpRows) break;
      warp.each([&](int lane) {
        MUON_UNROLL
        for (int i = 0; i < kPerPart; ++i) {
          slab.value[accumulator_row(lane, i)][accumulator_column(lane, i)] =
              accumulator(lane, part * kPerPart + i);
        }
      });
      warp.each([&](int lane) { store_rows(lane, part, addends[lane], slab); });
      warp.each([&](int lane) { store_columns(lane, part, slab); });
    }
  }

 private:
  static constexpr int kParts = kWidth / Slab::kColumns;
  static constexpr int kPerPart = kWarpRows * Slab::kColumns / kWarpLanes;

  struct Addends {
    Quad of[kParts][2];
  };

  [[nodiscard]] MUON_DEVICE int64_t offset_of(int row, int column) const {
    return lane_offset_ + (row * product_.target.row_stride + column) * 2;
  }

  MUON_DEVICE void store_chunk(int row, int column, const Chunk& chunk) const {
    const Bits bits = encode(chunk, kDtype);
    store(reinterpret_cast<Quad*>(product_.target.data + offset_of(row, column)),
          Quad{bits.word[0], bits.word[1], bits.word[2], bits.word[3]});
  }

  // All at once, so that their latency is paid once.
  MUON_DEVICE void fetch_addends(int lane, Addends& addends) const {
    MUON_UNROLL
    for (int part = 0; part < kParts; ++part) {
      MUON_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = first_row_ + half * kChunk + lane / 4;
        const int column = first_column_ + part * Slab::kColumns + lane % 4 * kChunk;
        addends.of[part][half] =
            product_.addend != nullptr && column <= row
                ? load(reinterpret_cast<const Quad*>(product_.addend + offset_of(row, column)))
                : Quad{};
      }
    }
  }

  // Also leaves the results in the slab.
  MUON_DEVICE void store_rows(int lane, int part, const Addends& addends, Slab& slab) const {
    const float beta = product_.addend != nullptr ? product_.beta : 0;
    MUON_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = half * kChunk + lane / 4;
      const int column = lane % 4 * kChunk;
      const Quad& addend = addends.of[part][half];
      Chunk chunk = decode({{addend.x, addend.y, addend.z, addend.w}}, kDtype);
      MUON_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        float& value = slab.value[row][column + i];
        chunk.value[i] = value = product_.alpha * value + beta * chunk.value[i];
      }
      const int target_column = first_column_ + part * Slab::kColumns + column;
      if (target_column < first_row_ + half * kChunk) {
        store_chunk(first_row_ + row, target_column, chunk);
      }
    }
  }

  // Two lanes write the 32 bytes that one column becomes.
  MUON_DEVICE void store_columns(int lane, int part, const Slab& slab) const {
    MUON_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane % 2 * kChunk;
      const int column = half * (kWarpLanes / 2) + lane / 2;
      const int target_row = first_column_ + part * Slab::kColumns + column;
      // Not negative in a block on the diagonal: how many of its rows lie above this column's
      // start.
      const int above = target_row - (first_row_ + row);
      if (above >= kChunk) continue;
      Chunk chunk;
      MUON_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        chunk.value[i] =
            i < above ? slab.value[row + above][column - above + i] : slab.value[row + i][column];
      }
      store_chunk(target_row, first_row_ + row, chunk);
    }
  }

  const Product& product_;
  int64_t lane_offset_;
  int first_row_;
  int first_column_;
};

}  // namespace muon::cuda::hopper

// The layout of registers. Every product reads and writes it as it is, so nothing is ever packed.
#pragma once

#include <cstdint>
#include <cstring>

namespace muon::cpu {

// A tile is square and row-major, and each of its rows is one cache line.
inline constexpr int64_t kSide = 16;
inline constexpr int64_t kTileSize = kSide * kSide;

constexpr int64_t tiles_for(int64_t length) { return (length + kSide - 1) / kSide; }

// A matrix of tiles, whose padding is zero. Each column of tiles, a panel, is contiguous.
// A wide register holds its n x m matrix transposed, so that its panels run along the long side.
struct Register {
  float* data = nullptr;
  int64_t rows = 0;  // In tiles, as is `columns`.
  int64_t columns = 0;

  [[nodiscard]] int64_t panel_stride() const { return rows * kTileSize; }
  [[nodiscard]] int64_t num_tiles() const { return rows * columns; }
  [[nodiscard]] float* tile(int64_t row, int64_t column) const {
    return data + column * panel_stride() + row * kTileSize;
  }
  [[nodiscard]] float& element(int64_t row, int64_t column) const {
    return tile(0, column / kSide)[row * kSide + column % kSide];
  }
};

using Quad [[gnu::vector_size(16)]] = float;

// Transposes 4 x 4 elements. The source may be the target.
inline void transpose_quads(const float* source, int64_t source_stride, float* target,
                            int64_t target_stride) {
  Quad rows[4];
  for (int64_t i = 0; i < 4; ++i) std::memcpy(&rows[i], source + i * source_stride, sizeof(Quad));
  const Quad upper_left = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
  const Quad upper_right = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
  const Quad lower_left = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
  const Quad lower_right = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
  const auto store = [&](int64_t row, Quad quad) {
    std::memcpy(target + row * target_stride, &quad, sizeof quad);
  };
  store(0, __builtin_shufflevector(upper_left, lower_left, 0, 1, 4, 5));
  store(1, __builtin_shufflevector(upper_left, lower_left, 2, 3, 6, 7));
  store(2, __builtin_shufflevector(upper_right, lower_right, 0, 1, 4, 5));
  store(3, __builtin_shufflevector(upper_right, lower_right, 2, 3, 6, 7));
}

// The source has `rows` x `columns` elements, both multiples of 4.
inline void transpose(const float* source, int64_t source_stride, float* target,
                      int64_t target_stride, int64_t rows = kSide, int64_t columns = kSide) {
  for (int64_t row = 0; row < rows; row += 4) {
    for (int64_t column = 0; column < columns; column += 4) {
      transpose_quads(source + row * source_stride + column, source_stride,
                      target + column * target_stride + row, target_stride);
    }
  }
}

// Copies a tile's lower triangle over its upper one.
inline void mirror_within(float* tile) {
  for (int64_t start = 0; start < kSide; start += 4) {
    transpose(tile + start * kSide, kSide, tile + start, kSide, 4, start);
    float* corner = tile + start * kSide + start;
    for (int64_t row = 1; row < 4; ++row) {
      for (int64_t column = 0; column < row; ++column) {
        corner[column * kSide + row] = corner[row * kSide + column];
      }
    }
  }
}

}  // namespace muon::cpu

#pragma once

#include "backend/cpu/kernels/floats.h"

// The register tile behind every float product: weights, Hessians and attention.
namespace bitsmith::BITSMITH_ISA {

inline constexpr int kTileRows = 6, kTileVectors = kManyRegisters ? 4 : 2, kTileCols = kTileVectors * kLanes;

// c[rows, cols] = a[rows, depth] · b[depth, cols], or += the same. All kTileCols columns of b must be readable.
struct FloatTile {
  const float* a;
  int64_t a_stride;  // floats
  const uint8_t* b;
  int64_t b_stride;  // bytes
  int64_t depth;
  RowSet c;
  int64_t first_col, cols;
  bool accumulate;
  const uint8_t* upcoming = nullptr;  // if set, one cache line from here on is requested for each step of depth
};

template <int kRows>
__attribute__((noinline)) void multiply_tile(const FloatTile& tile, int64_t first_row) {
  VecF sums[kRows][kTileVectors] = {};
  float* c[kRows];
  BITSMITH_UNROLL
  for (int r = 0; r < kRows; ++r) {
    c[r] = row_at<float>(tile.c, first_row + r) + tile.first_col;
    BITSMITH_UNROLL
    for (int i = 0; i < kTileCols; i += 16) __builtin_prefetch(c[r] + i, 1);
  }
  const float* a = tile.a + first_row * tile.a_stride;
  const uint8_t* b = tile.b;
  const uint8_t* upcoming = tile.upcoming == nullptr ? b : tile.upcoming;
  const int64_t upcoming_step = tile.upcoming == nullptr ? 0 : 64;
  for (int64_t k = 0; k < tile.depth; ++k, b += tile.b_stride, upcoming += upcoming_step) {
    __builtin_prefetch(upcoming, 0, 2);
    VecF columns[kTileVectors];
    BITSMITH_UNROLL
    for (int v = 0; v < kTileVectors; ++v) columns[v] = load(b + v * sizeof(VecF));
    BITSMITH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const VecF value = splat(a[r * tile.a_stride + k]);
      BITSMITH_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] = fma(value, columns[v], sums[r][v]);
    }
  }
  const int64_t cols = tile.cols;
  const bool accumulate = tile.accumulate;
  BITSMITH_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    const int64_t left = cols - v * kLanes;
    if (left <= 0) return;
    BITSMITH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* out = c[r] + v * kLanes;
      store_some(out, accumulate ? sums[r][v] + load_some(out, left) : sums[r][v], left);
    }
  }
}

// Rows [begin, end) of a and c. Requests from tile.upcoming stop at `upcoming_end`.
inline void multiply_tiles(FloatTile& tile, int64_t begin, int64_t end, const uint8_t* upcoming_end = nullptr) {
  for (int64_t row = begin, rows = 0; row < end; row += rows) {
    rows = next_tile(end - row, kTileRows);
    with_constant<kTileRows>(rows, [&](auto count) { multiply_tile<count.value>(tile, row); });
    if (tile.upcoming != nullptr) {
      tile.upcoming = upcoming_end - tile.upcoming > 64 * tile.depth ? tile.upcoming + 64 * tile.depth : nullptr;
    }
  }
}

}  // namespace bitsmith::BITSMITH_ISA

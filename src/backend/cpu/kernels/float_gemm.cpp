// Float products of many rows: both operands are copied to cache-sized panels, whatever their stored form.
#include "backend/cpu/kernels/float_tile.h"
#include "backend/cpu/kernels/quads.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

constexpr int64_t kFloatDepth = 256;
// One line of padding keeps a tile's rows out of each other's cache sets.
constexpr int64_t kPaddedDepth = kFloatDepth + 16;

struct FloatPanels {
  float a[kMaxBlockRows * kPaddedDepth];
  float b[kFloatDepth * kTileCols];
  float decoded[kLanes * kPaddedDepth];
};
static_assert(sizeof(FloatPanels) <= kProductScratchBytes);

// to[j][i] = factor · from[i][j]. `to` is written in whole vectors, padded with zeros.
void copy_transposed(const float* from, int64_t from_stride, int64_t rows, int64_t cols, float factor, float* to,
                     int64_t to_stride) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < cols; j += kLanes) {
      VecF square[kLanes];
      BITSMITH_UNROLL
      for (int r = 0; r < kLanes; ++r) {
        square[r] = i + r < rows ? load_some(from + (i + r) * from_stride + j, cols - j) * factor : VecF{};
      }
      transpose(square);
      BITSMITH_UNROLL
      for (int r = 0; r < kLanes; ++r) store(to + (j + r) * to_stride + i, square[r]);
    }
  }
}

FloatTile tile_of(const FloatPanels& panels, int64_t depth, const RowSet& c, int64_t first_col, int64_t cols,
                  bool accumulate) {
  return {panels.a, kPaddedDepth, reinterpret_cast<const uint8_t*>(panels.b), 4 * kTileCols, depth, c, first_col,
          cols,     accumulate};
}

void clear_if_narrow(FloatPanels& panels, int64_t cols) {
  if (cols < kTileCols) __builtin_memset(panels.b, 0, sizeof(panels.b));
}

}  // namespace

void float_prompt(const ProductBlock& block) {
  const KernelWeight& weight = *block.weight;
  auto& panels = *static_cast<FloatPanels*>(block.scratch);
  for (int64_t k = 0; k < weight.cols; k += kFloatDepth) {
    const int64_t depth = smaller(kFloatDepth, weight.cols - k);
    const int64_t first_byte = k * weight.row_bytes / weight.cols, bytes = depth * weight.row_bytes / weight.cols;
    for (int64_t t = 0; t < block.tokens; ++t)
      copy_scaled(row_at<float>(block.x, t) + k, 1, depth, panels.a + t * kPaddedDepth);
    for (int64_t first = 0; first < block.count; first += kTileCols) {
      const int64_t cols = smaller(kTileCols, block.count - first);
      clear_if_narrow(panels, cols);
      for (int64_t i = 0; i < cols; i += kLanes) {
        const int64_t rows = smaller(kLanes, cols - i);
        for (int64_t r = 0; r < rows; ++r) {
          const int64_t row = block.first + first + i + r;
          // Rows are read in short pieces, which the processor's own prefetcher does not follow.
          const uint8_t* ahead = weight.values + smaller(row + kLanes, weight.rows - 1) * weight.row_bytes + first_byte;
          for (int64_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(ahead + offset, 0, 2);
          decode(weight, row, k, depth, panels.decoded + r * kPaddedDepth);
        }
        copy_transposed(panels.decoded, kPaddedDepth, rows, depth, 1, panels.b + i, kTileCols);
      }
      FloatTile tile = tile_of(panels, depth, block.y, first, cols, block.accumulate || k > 0);
      multiply_tiles(tile, 0, block.tokens);
    }
  }
}

void gemm(const GemmBlock& block) {
  auto& panels = *static_cast<FloatPanels*>(block.scratch);
  const RowSet c{reinterpret_cast<uint8_t*>(block.c), 4 * block.c_stride};
  for (int64_t k = 0; k < block.depth; k += kFloatDepth) {
    const int64_t depth = smaller(kFloatDepth, block.depth - k);
    if (block.transpose_a) {
      copy_transposed(block.a + k * block.a_stride, block.a_stride, depth, block.rows, block.alpha, panels.a,
                      kPaddedDepth);
    } else {
      for (int64_t i = 0; i < block.rows; ++i) {
        copy_scaled(block.a + i * block.a_stride + k, block.alpha, depth, panels.a + i * kPaddedDepth);
      }
    }
    for (int64_t first = 0; first < block.cols && first < block.rows + block.diagonal; first += kTileCols) {
      const int64_t cols = smaller(kTileCols, block.cols - first);
      clear_if_narrow(panels, cols);
      if (block.transpose_b) {
        copy_transposed(block.b + first * block.b_stride + k, block.b_stride, cols, depth, 1, panels.b, kTileCols);
      } else {
        for (int64_t i = 0; i < depth; ++i) {
          const float* ahead = block.b + (k + smaller(i + 16, depth - 1)) * block.b_stride + first;
          for (int64_t j = 0; j < cols; j += 16) __builtin_prefetch(ahead + j);
          copy_scaled(block.b + (k + i) * block.b_stride + first, 1, cols, panels.b + i * kTileCols);
        }
      }
      FloatTile tile = tile_of(panels, depth, c, first, cols, block.accumulate || k > 0);
      multiply_tiles(tile, first > block.diagonal ? first - block.diagonal : 0, block.rows);
    }
  }
}

}  // namespace bitsmith::BITSMITH_ISA

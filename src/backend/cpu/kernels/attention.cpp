// Attention over a cache of floats, for evaluation and calibration.
#include "backend/cpu/kernels/float_tile.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

// exp(score − largest) for the visible positions, first to end − 1, and 0 for the rest. Returns their sum, with
// that of a sink if there is one.
// Zeros change no sum, so a row's result does not depend on how far its tile reaches.
float exponentiate(float* scores, int64_t first, int64_t end, int64_t padded, const float* sink) {
  float largest = largest_of(scores + first, end - first);
  if (sink != nullptr && *sink > largest) largest = *sink;
  for (int64_t i = 0; i < first; ++i) scores[i] = -__builtin_inff();
  VecF sum{};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const VecF shares = lane_numbers() < static_cast<int>(end - i) ? exp(load(scores + i) - largest) : VecF{};
    store(scores + i, shares);
    sum += shares;
  }
  return sum_lanes(sum) + (sink == nullptr ? 0 : exp(splat(*sink - largest))[0]);
}

}  // namespace

void attend(const AttentionBlock& block) {
  constexpr int64_t kSize = sizeof(float);
  const KvHead& cache = block.cache;
  const int64_t rows = block.positions * block.heads, dim = cache.head_dim, stride = (dim + 63) / 64 * 64;
  const int64_t blocks = (block.first_position + block.positions + kKvPositions - 1) / kKvPositions;
  const int64_t key_bytes = dim * kKvPositions * kSize, value_bytes = cache.value_stride * kKvPositions * kSize;
  float* queries = block.scratch;
  float* results = queries + rows * stride;
  float* scores = results + rows * stride;

  for (int64_t r = 0; r < rows; ++r) {
    copy_scaled(block.q + r / block.heads * block.q_stride + r % block.heads * dim, block.scale, dim,
                queries + r * stride);
  }
  const RowSet score_rows{reinterpret_cast<uint8_t*>(scores), 4 * block.score_stride};
  for (int64_t b = 0; b < blocks; ++b) {
    const uint8_t* next = cache.blocks[smaller(b + 1, blocks - 1)] + cache.offset;
    FloatTile tile{queries, stride, nullptr, kKvPositions * kSize, dim, score_rows, 0, kTileCols, false, next};
    for (int64_t first = 0; first < kKvPositions; first += kTileCols) {
      tile.b = cache.blocks[b] + cache.offset + first * kSize;
      tile.first_col = b * kKvPositions + first;
      multiply_tiles(tile, 0, rows, next + key_bytes);
    }
  }
  // The queries are done with, so each row's first holds its sum of shares.
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t end = block.first_position + r / block.heads + 1;
    const int64_t first = block.window > 0 && end > block.window ? end - block.window : 0;
    if (block.mask != nullptr) {
      hide_masked(scores + r * block.score_stride, block.mask + r / block.heads * block.mask_stride, 0,
                  blocks * kKvPositions);
    }
    queries[r * stride] = exponentiate(scores + r * block.score_stride, first, end, blocks * kKvPositions,
                                       block.sinks == nullptr ? nullptr : block.sinks + r % block.heads);
  }
  const RowSet result_rows{reinterpret_cast<uint8_t*>(results), 4 * stride};
  for (int64_t b = 0; b < blocks; ++b) {
    const uint8_t* next = cache.blocks[smaller(b + 1, blocks - 1)] + cache.offset + key_bytes;
    FloatTile tile{scores + b * kKvPositions,
                   block.score_stride,
                   nullptr,
                   cache.value_stride * kSize,
                   kKvPositions,
                   result_rows,
                   0,
                   kTileCols,
                   b > 0,
                   next};
    for (; tile.first_col < cache.value_dim; tile.first_col += kTileCols) {
      tile.b = cache.blocks[b] + cache.offset + key_bytes + tile.first_col * kSize;
      multiply_tiles(tile, 0, rows, next + value_bytes);
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    copy_scaled(results + r * stride, 1 / queries[r * stride], cache.value_dim,
                block.out + r / block.heads * block.out_stride + r % block.heads * cache.value_dim);
  }
}

void append_kv(const KvHead& cache, int64_t position, const float* key, const float* value) {
  auto* keys = reinterpret_cast<float*>(cache.blocks[position / kKvPositions] + cache.offset);
  for (int64_t i = 0; i < cache.head_dim; ++i) keys[i * kKvPositions + position % kKvPositions] = key[i];
  copy_scaled(value, 1, cache.value_dim,
              keys + cache.head_dim * kKvPositions + position % kKvPositions * cache.value_stride);
}

}  // namespace bitsmith::BITSMITH_ISA

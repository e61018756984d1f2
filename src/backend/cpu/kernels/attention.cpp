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

template <DType kType>
void attend_as(const AttentionBlock& block) {
  constexpr int64_t kSize = size_of(kType);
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
      multiply_tiles<kType>(tile, 0, rows, next + key_bytes);
    }
  }
  // The queries are done with, so each row's first holds its sum of shares.
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t end = block.first_position + r / block.heads + 1;
    const int64_t first = block.window > 0 && end > block.window ? end - block.window : 0;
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
      multiply_tiles<kType>(tile, 0, rows, next + value_bytes);
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    copy_scaled(results + r * stride, 1 / queries[r * stride], cache.value_dim,
                block.out + r / block.heads * block.out_stride + r % block.heads * cache.value_dim);
  }
}

template <class Entry, class Narrow>
BITSMITH_INLINE void append_as(const KvHead& cache, int64_t position, const float* key, const float* value,
                               const Narrow& narrow) {
  auto* head = reinterpret_cast<Entry*>(cache.blocks[position / kKvPositions] + cache.offset);
  Entry* keys = head + position % kKvPositions;
  Entry* values = head + cache.head_dim * kKvPositions + position % kKvPositions * cache.value_stride;
  for_each_vector(cache.value_dim, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    store(values + i, narrow(load_some(value + i, left)));
  });
  for_each_vector(cache.head_dim, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    Entry narrowed[kLanes];
    store(narrowed, narrow(load_some(key + i, left)));
    for (int64_t lane = 0; lane < left; ++lane) keys[(i + lane) * kKvPositions] = narrowed[lane];
  });
}

}  // namespace

void append_kv(const KvHead& cache, int64_t position, const float* key, const float* value) {
  if (cache.half) return append_as<uint16_t>(cache, position, key, value, [](VecF x) { return to_f16(x); });
  append_as<float>(cache, position, key, value, [](VecF x) { return x; });
}

void attend(const AttentionBlock& block) {
  if (block.cache.half) return attend_as<DType::kF16>(block);
  attend_as<DType::kF32>(block);
}

}  // namespace bitsmith::BITSMITH_ISA

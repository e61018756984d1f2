#pragma once

#include "backend/cpu/kernels/pairs.h"

// A few rows of 16-bit integers times the squares of an integer cache.
namespace bitsmith::BITSMITH_ISA {

inline constexpr int kPairRows = 6, kPairVectors = kLanes == 16 ? 4 : 2;
inline constexpr int64_t kSquare = kKvPositions * kKvStrip, kSegmentBlocks = kKvSegment / kKvPositions;

// c[rows, 64] = steps[row] · column_scales[column] · a · b, or += the same. The depth runs through several squares of
// b.
template <class Entry>
struct PairProduct {
  const int16_t* a;
  int64_t a_stride;
  const float* steps;
  int64_t steps_stride;
  float* c;
  int64_t c_stride;
  int64_t depth = kKvStrip, squares = 1;
  const float* column_scales = nullptr;
  bool accumulate = false;
  const Entry* b[kSegmentBlocks] = {};
  // If set, as much as it reads is requested from here on, a quarter from each: memory is fastest on several streams.
  const Entry* upcoming[kSegmentBlocks] = {};
};

template <int kRows, class Entry>
BITSMITH_INLINE void add_pair(const int16_t* a, int64_t a_stride, const Entry* b, int64_t depth,
                              PairSums (&sums)[kRows][kPairVectors]) {
  VecShorts columns[kPairVectors];
  BITSMITH_UNROLL
  for (int v = 0; v < kPairVectors; ++v) columns[v] = load_pairs(b + place_in_square(0, int64_t{v} * kLanes, depth));
  BITSMITH_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const auto pair = (VecShorts)(VecI{} + load<int32_t>(a + r * a_stride));
    BITSMITH_UNROLL
    for (int v = 0; v < kPairVectors; ++v) sums[r][v].add(pair, columns[v]);
  }
}

template <int kRows, bool kRequests, class Entry>
__attribute__((noinline)) void multiply_pairs(const PairProduct<Entry>& product) {
  constexpr int64_t kColumns = int64_t{kPairVectors} * kLanes, kLine = 64 / sizeof(Entry);
  static_assert(kKvDepthStep == 2 * kSegmentBlocks);
  const int64_t a_stride = product.a_stride, depth = product.depth;
  int64_t requested = 0;
  for (int64_t col = 0; col < kKvStrip; col += kColumns) {
    PairSums sums[kRows][kPairVectors] = {};
    for (int64_t square = 0; square < product.squares; ++square) {
      const Entry* b = product.b[square] + place_in_square(0, col, depth);
      const int16_t *a = product.a + square * kKvStrip, *end = a + depth;
      for (; a < end; a += kKvDepthStep, b += kKvDepthStep * kKvPanel, requested += 2 * kColumns) {
// Unrolled, prompts are slower on Zen 3.
#pragma GCC unroll 1
        for (int64_t i = 0; i < kSegmentBlocks; ++i) {
          BITSMITH_UNROLL
          for (int64_t entry = 0; kRequests && entry < 2 * kColumns; entry += kLine)
            __builtin_prefetch(product.upcoming[i] + requested + entry, 0, 2);
          add_pair(a + 2 * i, a_stride, b + 2 * i * kKvPanel, depth, sums);
        }
      }
    }
    VecF scales[kPairVectors];
    BITSMITH_UNROLL
    for (int v = 0; v < kPairVectors; ++v)
      scales[v] = product.column_scales != nullptr ? load(product.column_scales + col + v * kLanes) : splat(1);
    const auto write = [&, steps = product.steps, steps_stride = product.steps_stride, c = product.c + col,
                        c_stride = product.c_stride](auto accumulate) BITSMITH_INLINE_LAMBDA {
      BITSMITH_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float step = steps[r * steps_stride];
        BITSMITH_UNROLL
        for (int v = 0; v < kPairVectors; ++v) {
          float* out = c + r * c_stride + v * kLanes;
          const VecF total = to_float(sums[r][v].total()), factor = scales[v] * step;
          store(out, accumulate.value ? fma(total, factor, load(out)) : total * factor);
        }
      }
    };
    product.accumulate ? write(Constant<1>{}) : write(Constant<0>{});
  }
}

}  // namespace bitsmith::BITSMITH_ISA

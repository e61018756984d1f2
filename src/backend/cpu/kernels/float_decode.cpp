// Few tokens times any weights, in float: dot products along the rows as they lie in the file.
#include "backend/cpu/kernels/floats.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

constexpr int kDotRows = 4, kDotTokens = kManyRegisters ? 4 : 2;

// Row r gives output first + r · gap.
struct DotRows {
  const uint8_t* values[kDotRows];
  int64_t first, gap;
};

template <DType kType, int kTokens>
__attribute__((noinline)) void dot_tile(const ProductBlock& block, const DotRows& rows, int64_t first_token) {
  constexpr int64_t kSize = size_of(kType);
  const float* x[kTokens];
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) x[t] = row_at<float>(block.x, first_token + t);
  VecF sums[kDotRows][kTokens] = {};
  for_each_vector(block.weight->cols, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    BITSMITH_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      const uint8_t* from = rows.values[r] + i * kSize;
      __builtin_prefetch(from + 1024);
      const VecF w = left == kLanes ? load_as<kType>(from) : load_short(kType, from, left * kSize);
      BITSMITH_UNROLL
      for (int t = 0; t < kTokens; ++t) sums[r][t] = fma(w, load_some(x[t] + i, left), sums[r][t]);
    }
  });
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    float* y = row_at<float>(block.y, first_token + t);
    BITSMITH_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      const int64_t out = rows.first + r * rows.gap;
      if (out < block.count) y[out] = sum_lanes(sums[r][t]) + (block.accumulate ? y[out] : 0);
    }
  }
}

template <DType kType>
void dot_tokens(const ProductBlock& block, const DotRows& rows) {
  for (int64_t t = 0, tile = 0; t < block.tokens; t += tile) {
    tile = next_tile(block.tokens - t, kDotTokens);
    with_constant<kDotTokens>(tile, [&](auto tokens) { dot_tile<kType, tokens.value>(block, rows, t); });
  }
}

}  // namespace

void float_decode(const ProductBlock& block) {
  const KernelWeight& weight = *block.weight;
  const bool coded = weight.type == DType::kFp8 || weight.type == DType::kU32;
  DotRows rows{{}, 0, (block.count + kDotRows - 1) / kDotRows};
  for (; rows.first < rows.gap; ++rows.first) {
    for (int r = 0; r < kDotRows; ++r) {
      const int64_t row = block.first + smaller(rows.first + r * rows.gap, block.count - 1);
      rows.values[r] = weight.values + row * weight.row_bytes;
      if (!coded) continue;
      float* decoded = static_cast<float*>(block.scratch) + r * weight.cols;
      decode(weight, row, 0, weight.cols, decoded);
      rows.values[r] = reinterpret_cast<const uint8_t*>(decoded);
    }
    if (weight.type == DType::kBf16) {
      dot_tokens<DType::kBf16>(block, rows);
    } else if (weight.type == DType::kF16) {
      dot_tokens<DType::kF16>(block, rows);
    } else {
      dot_tokens<DType::kF32>(block, rows);
    }
  }
}

}  // namespace bitsmith::BITSMITH_ISA

// Few tokens times affine weights. Memory bounds it, so rows are read as they lie in the file.
#include "backend/cpu/kernels/codes.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

constexpr int64_t kCodePrefetchBytes = 1024, kScalePrefetchBytes = 256;

// Adds one group of each row to that row's sum with each token. `factors` holds scale · d.
template <int kBits, int kGroup, int kRows, int kTokens>
BITSMITH_INLINE void add_group(const uint8_t* const (&codes)[kRows], const uint8_t* const (&x)[kTokens], int64_t group,
                               const float* factors, VecF (&sums)[kRows][kTokens]) {
  constexpr int kCount = kGroup < kCodes ? kGroup : kCodes, kVectors = kGroup / kCount;
  constexpr bool kCentred = is_centred(kBits);
  BITSMITH_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const uint8_t* packed = codes[r] + group * (kGroup * kBits / 8);
    __builtin_prefetch(packed + kCodePrefetchBytes);
    VecI w[kVectors];
    BITSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) w[v] = unpack_for_dot<kBits, kCount>(packed + v * kCount * kBits / 8);
    BITSMITH_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const uint8_t* z = x[t] + group * kGroup;
      VecI sum{};
      if constexpr (kVectors == 1) {
        sum = dot<kCentred>(sum, w[0], load<VecI>(z));
      } else {
        BITSMITH_UNROLL
        for (int v = 0; v < kVectors; v += 2) {
          sum = dot<kCentred>(sum, w[v], load<VecI>(z + v * kCodes), w[v + 1], load<VecI>(z + (v + 1) * kCodes));
        }
      }
      sums[r][t] = fma(to_float(sum), splat(factors[(r * kTokens + t) * kLanes]), sums[r][t]);
    }
  }
}

// Rows i, i + gap, i + 2 · gap … of the block for each i in [begin, end): far-apart streams keep more reads in flight.
template <int kBits, int kGroup, int kRows, int kTokens>
__attribute__((noinline)) void stream_rows(const ProductBlock& block, int64_t first_token, int64_t begin, int64_t end,
                                           int64_t gap) {
  const KernelWeight weight = *block.weight;
  const Int8Layout layout = block.layout;
  const int64_t groups = weight.cols / kGroup;
  const uint8_t* x[kTokens];
  float* y[kTokens];
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    x[t] = row_at<uint8_t>(block.x, first_token + t);
    y[t] = row_at<float>(block.y, first_token + t);
  }
  for (int64_t i = begin; i < end; ++i) {
    int64_t rows[kRows];
    const uint8_t* codes[kRows];
    BITSMITH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      rows[r] = block.first + smaller(i + r * gap, block.count - 1);
      codes[r] = weight.values + rows[r] * weight.row_bytes;
      __builtin_prefetch(weight.scales + rows[r] * weight.scale_row_bytes + kScalePrefetchBytes);
      __builtin_prefetch(weight.biases + rows[r] * weight.scale_row_bytes + kScalePrefetchBytes);
    }
    VecF sums[kRows][kTokens] = {};
    for (int64_t first = 0; first < groups; first += kLanes) {
      alignas(64) float factors[kRows * kTokens * kLanes];
      BITSMITH_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const GroupScales stored = load_group_scales(weight, rows[r], first);
        BITSMITH_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          store(factors + (r * kTokens + t) * kLanes, stored.scales * load(x[t] + layout.scales_offset + 4 * first));
          sums[r][t] = fma(stored.biases, load(x[t] + layout.sums_offset + 4 * first), sums[r][t]);
        }
      }
      const int64_t count = smaller(kLanes, groups - first);
      for (int64_t g = 0; g < count; ++g) add_group<kBits, kGroup>(codes, x, first + g, factors + g, sums);
    }
    BITSMITH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const int64_t out = i + r * gap;
      if (out >= block.count) continue;
      BITSMITH_UNROLL
      for (int t = 0; t < kTokens; ++t) y[t][out] = sum_lanes(sums[r][t]) + (block.accumulate ? y[t][out] : 0);
    }
  }
}

template <int kBits, int kGroup>
void multiply_streaming(const ProductBlock& block) {
  if (block.tokens == 1) {
    constexpr int kRows = kManyRegisters ? 4 : 2;
    const int64_t gap = (block.count + kRows - 1) / kRows;
    return stream_rows<kBits, kGroup, kRows, 1>(block, 0, 0, gap, gap);
  }
  // A few rows at a time stay in the first cache while all tokens pass over them.
  constexpr int64_t kRun = 4;
  const int64_t gap = (block.count + 1) / 2;
  for (int64_t begin = 0; begin < gap; begin += kRun) {
    const int64_t end = smaller(begin + kRun, gap);
    for (int64_t t = 0, left = block.tokens; left > 0; left = block.tokens - t) {
      if (kLanes == 16 && left >= 6 && left != 7) {
        if constexpr (kLanes == 16) stream_rows<kBits, kGroup, 2, 6>(block, t, begin, end, gap);
        t += 6;
      } else if (left == 2 || left == 4) {
        stream_rows<kBits, kGroup, 2, 2>(block, t, begin, end, gap);
        t += 2;
      } else {
        stream_rows<kBits, kGroup, 2, 3>(block, t, begin, end, gap);
        t += 3;
      }
    }
  }
}

}  // namespace

void int8_decode(const ProductBlock& block) {
  with_bits(block.weight->bits, [&](auto bits) {
    if (block.layout.group == 32) return multiply_streaming<bits.value, 32>(block);
    multiply_streaming<bits.value, 64>(block);
  });
}

}  // namespace bitsmith::BITSMITH_ISA

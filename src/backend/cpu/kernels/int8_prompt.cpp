// Many tokens times affine weights. Arithmetic bounds it, so a panel of rows is unpacked once, with one row
// in each lane, and every token passes over it. No sum across lanes remains.
#include "backend/cpu/kernels/codes.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

constexpr int kInt8Vectors = 2, kInt8Rows = kInt8Vectors * kLanes;
constexpr int kInt8Tokens = kLanes == 16 ? 6 : 4;
constexpr int kInt8Depth = 1024;

struct Int8Panel {
  VecI codes[kInt8Depth / 4][kInt8Vectors];  // four inputs in each lane
  VecF scales[kInt8Depth / 32][kInt8Vectors], biases[kInt8Depth / 32][kInt8Vectors];
  VecF partial[kMaxBlockRows][kInt8Vectors];  // each token's sum over the earlier columns
};
static_assert(sizeof(Int8Panel) <= kProductScratchBytes);

// The part of a ProductBlock that one panel covers.
struct PanelPlace {
  int64_t first_row, rows, first_col, cols;
};

// Quad q of the i-th unpacking is row 4q + i, so that one transposition inside the quads puts row r in lane r.
template <int kBits, int kPieces>
BITSMITH_INLINE void pack_pieces(const uint8_t* const (&rows)[4][kQuads], int64_t col, VecI* to) {
  VecI pieces[4][kPieces];
  BITSMITH_UNROLL
  for (int i = 0; i < 4; ++i) unpack_for_dot<kBits>(rows[i], col / 8 * stored_bits(kBits), pieces[i]);
  BITSMITH_UNROLL
  for (int p = 0; p < kPieces; ++p) {
    VecF four[4] = {(VecF)pieces[0][p], (VecF)pieces[1][p], (VecF)pieces[2][p], (VecF)pieces[3][p]};
#if defined(BITSMITH_I8MM)
    // Eight inputs of two rows in each vector: rows 0 and 1, then 2 and 3, and the same for the next eight inputs.
    const VecF row0 = four[0], row2 = four[2];
    four[0] = (VecF)vzip1q_s64((int64x2_t)row0, (int64x2_t)four[1]);
    four[2] = (VecF)vzip2q_s64((int64x2_t)row0, (int64x2_t)four[1]);
    four[1] = (VecF)vzip1q_s64((int64x2_t)row2, (int64x2_t)four[3]);
    four[3] = (VecF)vzip2q_s64((int64x2_t)row2, (int64x2_t)four[3]);
#else
    transpose_in_quads(four);
#endif
    BITSMITH_UNROLL
    for (int i = 0; i < 4; ++i) to[(4 * p + i) * kInt8Vectors] = (VecI)four[i];
  }
}

template <int kBits>
void pack_codes(const ProductBlock& block, const PanelPlace& place, Int8Panel& panel) {
  const KernelWeight& weight = *block.weight;
  for (int v = 0; v < kInt8Vectors; ++v) {
    const uint8_t* rows[4][kQuads];
    for (int r = 0; r < kLanes; ++r) {
      const int64_t row = block.first + place.first_row + smaller(v * kLanes + r, place.rows - 1);
      rows[r % 4][r / 4] = weight.values + row * weight.row_bytes + place.first_col / 8 * stored_bits(kBits);
    }
    int64_t col = 0;
    for (; col + 64 <= place.cols; col += 64) pack_pieces<kBits, 4>(rows, col, &panel.codes[col / 4][v]);
    if (col < place.cols) pack_pieces<kBits, 2>(rows, col, &panel.codes[col / 4][v]);
  }
}

void pack_scales(const ProductBlock& block, const PanelPlace& place, Int8Panel& panel) {
  const int64_t first_group = place.first_col / block.layout.group, groups = place.cols / block.layout.group;
  const KernelWeight& weight = *block.weight;
  const int64_t first_row = block.first + place.first_row, last_row = first_row + place.rows - 1;
  for (int v = 0; v < kInt8Vectors; ++v) {
    for (int64_t first = 0; first < groups; first += kLanes) {
      VecF scales[kLanes], biases[kLanes];
      const auto load_row = [&](int r, const auto& load_scales) BITSMITH_INLINE_LAMBDA {
        const GroupScales stored =
            load_scales(weight, smaller(first_row + v * kLanes + r, last_row), first_group + first);
        scales[r] = stored.scales;
        biases[r] = stored.biases;
      };
      if (has_usual_scales(weight, last_row, first_group + first)) {
        BITSMITH_UNROLL
        for (int r = 0; r < kLanes; ++r) load_row(r, load_usual_scales);
      } else {
        for (int r = 0; r < kLanes; ++r) load_row(r, load_group_scales);
      }
      transpose(scales);
      transpose(biases);
      BITSMITH_UNROLL
      for (int g = 0; g < kLanes; ++g) {
        panel.scales[first + g][v] = scales[g];
        panel.biases[first + g][v] = biases[g];
      }
    }
  }
}

// dot_group multiplies one group of kWidth inputs, to which `z` points for each token.
#if defined(BITSMITH_I8MM)

// One instruction multiplies two tokens by two rows, over eight inputs. An odd token is paired with itself.
template <bool kCentred, int kRun, int kWidth, int kTokens>
BITSMITH_INLINE void dot_group(const VecI (*codes)[kInt8Vectors], const uint8_t* const (&z)[kTokens],
                               VecI (&dots)[kTokens][kInt8Vectors]) {
  constexpr int kPairs = (kTokens + 1) / 2;
  int32x4_t sums[kPairs][kInt8Vectors][2] = {};
  for (int col = 0; col < kWidth; col += 16, codes += 4) {
    BITSMITH_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const auto first = load<int64x2_t>(z[2 * pair] + col),
                 second = load<int64x2_t>(z[smaller(2 * pair + 1, kTokens - 1)] + col);
      const int8x16_t both[2] = {(int8x16_t)vzip1q_s64(first, second), (int8x16_t)vzip2q_s64(first, second)};
      BITSMITH_UNROLL
      for (int i = 0; i < 4; ++i) {
        BITSMITH_UNROLL
        for (int v = 0; v < kInt8Vectors; ++v)
          sums[pair][v][i % 2] = vmmlaq_s32(sums[pair][v][i % 2], both[i / 2], (int8x16_t)codes[i][v]);
      }
    }
  }
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    BITSMITH_UNROLL
    for (int v = 0; v < kInt8Vectors; ++v) {
      const auto low = (int64x2_t)sums[t / 2][v][0], high = (int64x2_t)sums[t / 2][v][1];
      dots[t][v] = (VecI)(t % 2 == 0 ? vzip1q_s64(low, high) : vzip2q_s64(low, high));
    }
  }
}

#else

// Each step takes four inputs.
template <bool kCentred, int kTokens>
BITSMITH_INLINE void dot_step(const VecI (*codes)[kInt8Vectors], const uint8_t* const (&z)[kTokens], int col,
                              VecI (&running)[kTokens][kInt8Vectors]) {
  VecI w[kInt8Vectors];
  BITSMITH_UNROLL
  for (int v = 0; v < kInt8Vectors; ++v) w[v] = in_order(codes[col / 4][v]);
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) dot<kCentred>(running[t], w, VecI{} + load<int32_t>(z[t] + col));
}

template <bool kCentred, int kRun, int kWidth, int kTokens>
BITSMITH_INLINE void dot_group(const VecI (*codes)[kInt8Vectors], const uint8_t* const (&z)[kTokens],
                               VecI (&dots)[kTokens][kInt8Vectors]) {
  if constexpr (kRun == 0) {
    for (int col = 0; col < kWidth; col += 8) {
      dot_step<kCentred>(codes, z, col, dots);
      dot_step<kCentred>(codes, z, col + 4, dots);
    }
  } else {
    constexpr int kSteps = kRun < kWidth / 4 ? kRun : kWidth / 4;
    BITSMITH_UNROLL
    for (int first = 0; first < kWidth / 4; first += kSteps) {
      VecI running[kTokens][kInt8Vectors] = {};
      BITSMITH_UNROLL
      for (int step = first; step < first + kSteps; ++step)
        dot_step<kCentred>(codes, z, column_of_step(step, kWidth), running);
      BITSMITH_UNROLL
      for (int t = 0; t < kTokens; ++t) widen(dots[t], running[t]);
    }
  }
}

#endif

// Hides where a pointer came from. GCC would otherwise work out every address of a group in advance, on the stack.
BITSMITH_INLINE const uint8_t* opaque(const uint8_t* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <bool kCentred, int kRun, int kWidth, int kTokens>
BITSMITH_INLINE void dot_in_longest_runs(const VecI (*codes)[kInt8Vectors], const uint8_t* const (&x)[kTokens],
                                         const Int8Layout& layout, int64_t group, VecI (&dots)[kTokens][kInt8Vectors]) {
  const auto in_runs_of = [&](auto run) BITSMITH_INLINE_LAMBDA {
    const uint8_t* z[kTokens];
    BITSMITH_UNROLL
    for (int t = 0; t < kTokens; ++t) z[t] = opaque(x[t] + group * kWidth);
    dot_group<kCentred, run.value, kWidth>(codes, z, dots);
  };
  if constexpr (!kCentred && kRun > 0 && kRun < kWidth / 4) {
    uint8_t headroom = 1;
    BITSMITH_UNROLL
    for (const uint8_t* row : x) headroom &= row[layout.headroom_offset + group];
    if (__builtin_expect(headroom, 1) != 0) return in_runs_of(Constant<2 * kRun>{});
  }
  in_runs_of(Constant<kRun>{});
}

// The weights of the next panel, requested a few lines at a time while this one is multiplied.
struct Lookahead {
  const uint8_t *next, *end;
  int64_t lines;

  BITSMITH_INLINE void advance() {
    for (int64_t i = 0; i < lines && next < end; ++i, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

template <bool kCentred, int kRun, int kWidth, int kTokens>
__attribute__((noinline)) void multiply_int8_tile(const ProductBlock& block, const PanelPlace& place,
                                                  int64_t first_token, Int8Panel& panel, Lookahead& lookahead) {
  const Int8Layout layout = block.layout;
  const bool last = place.first_col + place.cols == layout.cols;
  const int64_t first_group = place.first_col / kWidth, groups = place.cols / kWidth;
  const uint8_t *x[kTokens], *upcoming[kTokens];
  VecF sums[kTokens][kInt8Vectors];
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    x[t] = row_at<uint8_t>(block.x, first_token + t);
    upcoming[t] = row_at<uint8_t>(block.x, smaller(first_token + kTokens + t, block.tokens - 1));
    __builtin_prefetch(upcoming[t] + layout.scales_offset + 4 * first_group);
    __builtin_prefetch(upcoming[t] + layout.sums_offset + 4 * first_group);
    __builtin_prefetch(upcoming[t] + layout.headroom_offset + first_group);
    BITSMITH_UNROLL
    for (int v = 0; v < kInt8Vectors; ++v) {
      sums[t][v] = place.first_col == 0 ? VecF{} : panel.partial[first_token + t][v];
      if (last) __builtin_prefetch(row_at<float>(block.y, first_token + t) + place.first_row + v * kLanes, 1);
    }
  }

  Lookahead weights = lookahead;  // in registers
  for (int64_t g = 0; g < groups; ++g) {
    const int64_t group = first_group + g;
    VecI dots[kTokens][kInt8Vectors] = {};
    dot_in_longest_runs<kCentred, kRun, kWidth>(panel.codes + g * (kWidth / 4), x, layout, group, dots);
    weights.advance();
    BITSMITH_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      __builtin_prefetch(upcoming[t] + group * kWidth);
      const VecF scale = splat(load<float>(x[t] + layout.scales_offset + 4 * group));
      const VecF total = splat(load<float>(x[t] + layout.sums_offset + 4 * group));
      BITSMITH_UNROLL
      for (int v = 0; v < kInt8Vectors; ++v) {
        sums[t][v] = fma(to_float(dots[t][v]), panel.scales[g][v] * scale, fma(panel.biases[g][v], total, sums[t][v]));
      }
    }
  }
  lookahead = weights;
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    float* y = row_at<float>(block.y, first_token + t) + place.first_row;
    BITSMITH_UNROLL
    for (int v = 0; v < kInt8Vectors; ++v) {
      const int64_t left = place.rows - v * kLanes;
      if (!last) {
        panel.partial[first_token + t][v] = sums[t][v];
      } else if (left > 0) {
        store_some(y + v * kLanes, block.accumulate ? sums[t][v] + load_some(y + v * kLanes, left) : sums[t][v], left);
      }
    }
  }
}

}  // namespace

void int8_prompt(const ProductBlock& block) {
  const KernelWeight& weight = *block.weight;
  auto& panel = *static_cast<Int8Panel*>(block.scratch);
  const int64_t steps = (block.tokens + kInt8Tokens - 1) / kInt8Tokens * (weight.cols / block.layout.group);
  for (int64_t row = 0; row < block.count; row += kInt8Rows) {
    const int64_t rows = smaller(kInt8Rows, block.count - row), next_row = block.first + row + rows;
    const int64_t next_bytes = smaller(kInt8Rows, block.count - row - rows) * weight.row_bytes;
    const uint8_t* next = weight.values + next_row * weight.row_bytes;
    Lookahead lookahead{next, next + next_bytes, next_bytes / 64 / steps + 1};
    for (int64_t offset = 0; offset < kInt8Rows * weight.scale_row_bytes && next_bytes > 0; offset += 64) {
      __builtin_prefetch(weight.scales + next_row * weight.scale_row_bytes + offset, 0, 2);
      __builtin_prefetch(weight.biases + next_row * weight.scale_row_bytes + offset, 0, 2);
    }
    for (int64_t col = 0; col < weight.cols; col += kInt8Depth) {
      const PanelPlace place{row, rows, col, smaller(kInt8Depth, weight.cols - col)};
      with_bits(weight.bits, [&](auto bits) { pack_codes<bits.value>(block, place, panel); });
      pack_scales(block, place, panel);
      for (int64_t t = 0, tile = 0; t < block.tokens; t += tile) {
        tile = next_tile(block.tokens - t, kInt8Tokens);
        with_constant<kInt8Tokens>(tile, [&](auto tokens) {
          with_bits(weight.bits, [&](auto bits) {
            constexpr int kBits = decltype(bits)::value, kTokens = decltype(tokens)::value;
            constexpr bool kCentred = is_centred(kBits);
            (block.layout.group == 32
                 ? multiply_int8_tile<kCentred, dot_run(kBits), 32, kTokens>
                 : multiply_int8_tile<kCentred, dot_run(kBits), 64, kTokens>)(block, place, t, panel, lookahead);
          });
        });
      }
    }
  }
}

}  // namespace bitsmith::BITSMITH_ISA

// Few tokens times affine weights. Memory bounds it, so rows are read as they lie in the file. With one row in each
// quad, a whole group adds up in integers before it is scaled, which halves the work for each further token.
#include "backend/cpu/kernels/codes.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

constexpr int64_t kCodePrefetchBytes = 512, kScalePrefetchBytes = 128;
// Into the second cache. Only the fastest kernel outruns the nearer request.
#if defined(__AVX512VNNI__)
constexpr int64_t kFarPrefetchBytes = 2048;
#else
constexpr int64_t kFarPrefetchBytes = 0;
#endif
// Tokens that share one unpacking of the codes.
constexpr int kMostDecodeTokens = kManyRegisters || kLanes == 8 ? 6 : 3;

// How one group of activations' worth of codes is stored and unpacked.
template <int kCodeBits, int kGroupPieces, bool kByBytes = false>
struct GroupForm {
  static constexpr int kBits = kCodeBits, kPieces = kGroupPieces, kBytes = 2 * stored_bits(kBits) * kPieces;

  static BITSMITH_INLINE void unpack(const uint8_t* const* rows, int64_t group, VecI (&pieces)[kPieces]) {
#if defined(__AVX512VNNI__)
    if constexpr (kByBytes) return unpack_by_bytes<kBits>(rows, group * kBytes, pieces);
#endif
    unpack_for_dot<kBits>(rows, group * kBytes, pieces);
  }
};

// The scales and biases of kLanes groups. Quad r of vector q holds row r's for groups 4q to 4q + 3.
struct QuadScales {
  VecF scales[kQuads], biases[kQuads];
};

__attribute__((noinline)) void load_any_scales(const KernelWeight& weight, const int64_t (&rows)[kQuads],
                                               int64_t first_group, QuadScales& to) {
  for (int r = 0; r < kQuads; ++r) {
    const GroupScales stored = load_group_scales(weight, rows[r], first_group);
    to.scales[r] = stored.scales;
    to.biases[r] = stored.biases;
  }
}

template <int kBits>
BITSMITH_INLINE void load_quad_scales(const KernelWeight& weight, const int64_t (&rows)[kQuads], int64_t first_group,
                                      QuadScales& to) {
  const int64_t last_end = rows[kQuads - 1] * weight.scale_row_bytes + 2 * (first_group + kLanes);
  if constexpr (kBits == kE2m1Codes) {
    BITSMITH_UNROLL
    for (int r = 0; r < kQuads; ++r) {
      const GroupScales stored = load_e2m1_scales(weight, rows[r], first_group);
      to.scales[r] = stored.scales;
      to.biases[r] = stored.biases;
    }
  } else if (!is_centred(kBits) && weight.scale_type == DType::kBf16 && weight.group != 128 &&
             last_end <= weight.scale_bytes) {
    // The usual form, with none of the general one's branches: short rows would spend a third of their time there.
    BITSMITH_UNROLL
    for (int r = 0; r < kQuads; ++r) {
      const int64_t offset = rows[r] * weight.scale_row_bytes + 2 * first_group;
      to.scales[r] = load_as<DType::kBf16>(weight.scales + offset);
      to.biases[r] = load_as<DType::kBf16>(weight.biases + offset);
    }
  } else {
    load_any_scales(weight, rows, first_group, to);
  }
  transpose_quads(to.scales);
  transpose_quads(to.biases);
}

template <int kBits, int kPieces, int kTokens>
BITSMITH_INLINE void add_group(const VecI (&w)[kPieces], const uint8_t* const (&x)[kTokens], int64_t group, VecF scales,
                               int64_t scales_offset, VecF (&sums)[kTokens]) {
  constexpr int kRun = dot_run(kBits) > 0 && dot_run(kBits) < kPieces ? dot_run(kBits) : kPieces;
  VecI dots[kTokens] = {};
  BITSMITH_UNROLL
  for (int first = 0; first < kPieces; first += kRun) {
    VecI running[kTokens] = {};
    BITSMITH_UNROLL
    for (int p = first; p < first + kRun; ++p) {
      BITSMITH_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        running[t] = dot<is_centred(kBits)>(running[t], w[p], broadcast_quad(x[t] + (group * kPieces + p) * 16));
      }
    }
    BITSMITH_UNROLL
    for (int t = 0; t < kTokens; ++t) dots[t] += widen(running[t]);
  }
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const VecF both = kTokens == 1 ? scales : scales * load<float>(x[t] + scales_offset + 4 * group);
    sums[t] = fma(to_float(dots[t]), both, sums[t]);
  }
}

// Quad r of sums[t] gathers the product of rows[r] and x[t].
template <class Form, int kTokens>
BITSMITH_INLINE void multiply_quads(const KernelWeight& weight, const int64_t (&rows)[kQuads], const Int8Layout& layout,
                                    const uint8_t* const (&x)[kTokens], VecF (&sums)[kTokens]) {
  // Unpacking runs a group ahead: its long chain would otherwise fill the processor's queues.
  constexpr bool kAhead = stored_bits(Form::kBits) != 4;
  const int64_t groups = weight.cols / (16 * Form::kPieces);
  const uint8_t* codes[kQuads];
  BITSMITH_UNROLL
  for (int r = 0; r < kQuads; ++r) codes[r] = weight.values + rows[r] * weight.row_bytes;
  VecI w[Form::kPieces], next[Form::kPieces];
  if constexpr (kAhead) Form::unpack(codes, 0, next);
  for (int64_t first = 0; first < groups; first += kLanes) {
    QuadScales stored;
    load_quad_scales<Form::kBits>(weight, rows, first, stored);
    BITSMITH_UNROLL
    for (const int64_t row : rows) {
      const int64_t wanted =
          row * weight.scale_row_bytes + (Form::kBits == kE2m1Codes ? 1 : 2) * first + kScalePrefetchBytes;
      __builtin_prefetch(weight.scales + wanted);
      __builtin_prefetch(weight.biases + wanted);
    }
    BITSMITH_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      BITSMITH_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        sums[t] = fma(stored.biases[q], (VecF)broadcast_quad(x[t] + layout.sums_offset + 4 * first + 16 * q), sums[t]);
      }
      // A lone token's scales join the weights' here, four groups at a time.
      if constexpr (kTokens == 1)
        stored.scales[q] *= (VecF)broadcast_quad(x[0] + layout.scales_offset + 4 * first + 16 * q);
    }
    const int64_t end = smaller(first + kLanes, groups);
    VecI lane{};
    for (int64_t group = first; group < end; ++group, lane += 1) {
      BITSMITH_UNROLL
      for (const uint8_t* row : codes) {
        __builtin_prefetch(row + group * Form::kBytes + kCodePrefetchBytes);
        if constexpr (kFarPrefetchBytes > 0) __builtin_prefetch(row + group * Form::kBytes + kFarPrefetchBytes, 0, 2);
      }
      if constexpr (kAhead) {
        BITSMITH_UNROLL
        for (int p = 0; p < Form::kPieces; ++p) w[p] = next[p];
        Form::unpack(codes, smaller(group + 1, groups - 1), next);
      } else {
        Form::unpack(codes, group, w);
      }
      const VecF scales = spread_lane(stored.scales[(group >> 2) & (kQuads - 1)], lane);
      add_group<Form::kBits>(w, x, group, scales, layout.scales_offset, sums);
    }
  }
}

// Each quad walks its own part of the block's rows: a core draws more from memory on several streams than on one.
BITSMITH_INLINE int64_t rows_of_quad(const ProductBlock& block) { return (block.count + kQuads - 1) / kQuads; }

// Rows [begin, end) of each quad's part.
template <class Form, int kTokens>
__attribute__((noinline)) void stream_rows(const ProductBlock& block, int64_t first_token, int64_t begin, int64_t end) {
  const uint8_t* x[kTokens];
  float* y[kTokens];
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    x[t] = row_at<uint8_t>(block.x, first_token + t);
    y[t] = row_at<float>(block.y, first_token + t);
  }
  const int64_t apart = rows_of_quad(block);
  for (int64_t i = begin; i < end; ++i) {
    int64_t rows[kQuads];
    BITSMITH_UNROLL
    for (int r = 0; r < kQuads; ++r) rows[r] = block.first + smaller(i + r * apart, block.count - 1);
    VecF sums[kTokens] = {};
    multiply_quads<Form>(*block.weight, rows, block.layout, x, sums);
    BITSMITH_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const VecF totals = sum_quads(sums[t]);
      BITSMITH_UNROLL
      for (int r = 0; r < kQuads; ++r) {
        const int64_t row = i + r * apart;
        if (row < block.count) y[t][row] = block.accumulate ? y[t][row] + totals[4 * r] : totals[4 * r];
      }
    }
  }
}

// The first rows, which no earlier row has asked for. An expert is only some ten microseconds of work.
void request_start(const ProductBlock& block) {
  const KernelWeight& weight = *block.weight;
  for (int r = 0; r < kQuads; ++r) {
    const int64_t row = block.first + r * rows_of_quad(block);
    for (int64_t offset = 0; offset < kScalePrefetchBytes; offset += 64) {
      __builtin_prefetch(weight.scales + row * weight.scale_row_bytes + offset);
      __builtin_prefetch(weight.biases + row * weight.scale_row_bytes + offset);
    }
    for (int64_t offset = 0; offset < kCodePrefetchBytes; offset += 64) {
      __builtin_prefetch(weight.values + row * weight.row_bytes + offset);
    }
  }
}

template <class Form>
void multiply_streaming(const ProductBlock& block) {
  // With more tokens than one pass takes, a few rows at a time stay in the first cache for all passes.
  const int64_t rows = rows_of_quad(block), run = block.tokens <= kMostDecodeTokens ? rows : 4 / kQuads;
  for (int64_t begin = 0; begin < rows; begin += run) {
    for (int64_t t = 0, tile = 0; t < block.tokens; t += tile) {
      tile = next_tile(block.tokens - t, kMostDecodeTokens);
      with_constant<kMostDecodeTokens>(
          tile, [&](auto tokens) { stream_rows<Form, tokens.value>(block, t, begin, smaller(begin + run, rows)); });
    }
  }
}

}  // namespace

void int8_decode(const ProductBlock& block) {
  request_start(block);
  with_bits(block.weight->bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    if (block.layout.group == 32) return multiply_streaming<GroupForm<kBits, 2>>(block);
#if defined(__AVX512VNNI__)
    if constexpr (kBits == 3 || kBits == 5 || kBits == 6) {
      if (has_byte_permutes()) return multiply_streaming<GroupForm<kBits, 4, true>>(block);
    }
#endif
    if constexpr (kBits != kE2m1Codes) multiply_streaming<GroupForm<kBits, 4>>(block);
  });
}

}  // namespace bitsmith::BITSMITH_ISA

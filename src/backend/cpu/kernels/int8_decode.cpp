// Few tokens times affine weights. Memory bounds it, so rows are read as they lie in the file. With one row in each
// quad, a whole group adds up in integers before it is scaled, which halves the work for each further token.
#include "backend/cpu/kernels/codes.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

constexpr int64_t kCodePrefetchBytes = 2048, kScalePrefetchBytes = 512;
constexpr int kMostDecodeTokens = kLanes == 16 ? 6 : 3;

// How one group of activations' worth of codes is stored and unpacked.
template <int kCodeBits, int kGroupPieces, bool kByBytes = false>
struct GroupForm {
  static constexpr int kBits = kCodeBits, kPieces = kGroupPieces, kBytes = 2 * kBits * kPieces;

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

template <bool kCentred>
BITSMITH_INLINE void load_quad_scales(const KernelWeight& weight, const int64_t (&rows)[kQuads], int64_t first_group,
                                      QuadScales& to) {
  const int64_t last_end = rows[kQuads - 1] * weight.scale_row_bytes + 2 * (first_group + kLanes);
  // The usual form, with none of the general one's branches: short rows would spend a third of their time there.
  if (!kCentred && weight.scale_type == DType::kBf16 && weight.group != 128 && last_end <= weight.scale_bytes) {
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

template <bool kCentred, int kPieces, int kTokens>
BITSMITH_INLINE void add_group(const VecI (&w)[kPieces], const uint8_t* const (&x)[kTokens], int64_t group, VecF scales,
                               int64_t scales_offset, VecF (&sums)[kTokens]) {
  VecI dots[kTokens] = {};
  BITSMITH_UNROLL
  for (int p = 0; p < kPieces; p += 2) {
    BITSMITH_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const uint8_t* z = x[t] + (group * kPieces + p) * 16;
      dots[t] = dot<kCentred>(dots[t], w[p], broadcast_quad(z), w[p + 1], broadcast_quad(z + 16));
    }
  }
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    sums[t] = fma(to_float(dots[t]), scales * load<float>(x[t] + scales_offset + 4 * group), sums[t]);
  }
}

// Quad r of sums[t] gathers the product of rows[r] and x[t].
template <class Form, int kTokens>
BITSMITH_INLINE void multiply_quads(const KernelWeight& weight, const int64_t (&rows)[kQuads], const Int8Layout& layout,
                                    const uint8_t* const (&x)[kTokens], VecF (&sums)[kTokens]) {
  constexpr bool kCentred = is_centred(Form::kBits);
  // Unpacking runs a group ahead, where registers allow: its long chain would otherwise fill the processor's queues.
  constexpr bool kAhead = kManyRegisters && Form::kBits != 4;
  const int64_t groups = weight.cols / (16 * Form::kPieces);
  const uint8_t* codes[kQuads];
  BITSMITH_UNROLL
  for (int r = 0; r < kQuads; ++r) codes[r] = weight.values + rows[r] * weight.row_bytes;
  // The rows are read side by side, but requested from memory as one stream.
  const uint8_t* wanted = codes[0] + kQuads * weight.row_bytes + kCodePrefetchBytes;
  VecI w[Form::kPieces], next[Form::kPieces];
  if constexpr (kAhead) Form::unpack(codes, 0, next);
  for (int64_t first = 0; first < groups; first += kLanes) {
    QuadScales stored;
    load_quad_scales<kCentred>(weight, rows, first, stored);
    const int64_t wanted_scales = rows[0] * weight.scale_row_bytes + 2 * kQuads * first + kScalePrefetchBytes;
    BITSMITH_UNROLL
    for (int line = 0; line < 2 * kQuads * kLanes; line += 64) {
      __builtin_prefetch(weight.scales + wanted_scales + line);
      __builtin_prefetch(weight.biases + wanted_scales + line);
    }
    BITSMITH_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      BITSMITH_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        sums[t] = fma(stored.biases[q], (VecF)broadcast_quad(x[t] + layout.sums_offset + 4 * first + 16 * q), sums[t]);
      }
    }
    const int64_t end = smaller(first + kLanes, groups);
    VecI lane{};
    for (int64_t group = first; group < end; ++group, lane += 1, wanted += kQuads * Form::kBytes) {
      BITSMITH_UNROLL
      for (int line = 0; line < kQuads * Form::kBytes; line += 64) __builtin_prefetch(wanted + line);
      if constexpr (kAhead) {
        BITSMITH_UNROLL
        for (int p = 0; p < Form::kPieces; ++p) w[p] = next[p];
        Form::unpack(codes, smaller(group + 1, groups - 1), next);
      } else {
        Form::unpack(codes, group, w);
      }
      const VecF scales = spread_lane(stored.scales[(group >> 2) & (kQuads - 1)], lane);
      add_group<kCentred>(w, x, group, scales, layout.scales_offset, sums);
    }
  }
}

// Rows [begin, end) of the block.
template <class Form, int kTokens>
__attribute__((noinline)) void stream_rows(const ProductBlock& block, int64_t first_token, int64_t begin, int64_t end) {
  const uint8_t* x[kTokens];
  float* y[kTokens];
  BITSMITH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    x[t] = row_at<uint8_t>(block.x, first_token + t);
    y[t] = row_at<float>(block.y, first_token + t);
  }
  for (int64_t i = begin; i < end; i += kQuads) {
    int64_t rows[kQuads];
    BITSMITH_UNROLL
    for (int r = 0; r < kQuads; ++r) rows[r] = block.first + smaller(i + r, end - 1);
    VecF sums[kTokens] = {};
    multiply_quads<Form>(*block.weight, rows, block.layout, x, sums);
    const int64_t count = smaller(kQuads, end - i);
    BITSMITH_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const VecF totals = sum_quads(sums[t]);
      BITSMITH_UNROLL
      for (int r = 0; r < kQuads; ++r) {
        if (r < count) y[t][i + r] = block.accumulate ? y[t][i + r] + totals[4 * r] : totals[4 * r];
      }
    }
  }
}

// The first rows, which no earlier row has asked for. An expert is only some ten microseconds of work.
void request_start(const ProductBlock& block) {
  const KernelWeight& weight = *block.weight;
  for (int64_t offset = 0; offset < kScalePrefetchBytes; offset += 64) {
    __builtin_prefetch(weight.scales + block.first * weight.scale_row_bytes + offset);
    __builtin_prefetch(weight.biases + block.first * weight.scale_row_bytes + offset);
  }
  for (int64_t offset = 0; offset < kQuads * weight.row_bytes + kCodePrefetchBytes; offset += 64) {
    __builtin_prefetch(weight.values + block.first * weight.row_bytes + offset);
  }
}

template <class Form>
void multiply_streaming(const ProductBlock& block) {
  // With more tokens than one pass takes, a few rows at a time stay in the first cache for all passes.
  const int64_t run = block.tokens <= kMostDecodeTokens ? block.count : 4;
  for (int64_t begin = 0; begin < block.count; begin += run) {
    for (int64_t t = 0, tile = 0; t < block.tokens; t += tile) {
      tile = next_tile(block.tokens - t, kMostDecodeTokens);
      with_constant<kMostDecodeTokens>(tile, [&](auto tokens) {
        stream_rows<Form, tokens.value>(block, t, begin, smaller(begin + run, block.count));
      });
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
    multiply_streaming<GroupForm<kBits, 4>>(block);
  });
}

}  // namespace bitsmith::BITSMITH_ISA

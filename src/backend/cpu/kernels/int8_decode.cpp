// Few tokens times affine weights. Memory bounds it, so rows are read as they lie in the file, one in each quad. A
// group adds up in integers, and four groups' sums then share a quad, so one float product scales them all.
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
// Tokens that share one unpacking of the codes. Up to the second number, each count has a kernel of its own.
constexpr int kMostDecodeTokens = 16, kMostUnrolledTokens = 6;
// Vectors of rows that share each load of activations.
constexpr int kRowSets = kQuads == 4 ? 1 : 2, kStreams = kRowSets * kQuads;

// How one group of activations' worth of codes is stored and unpacked.
template <int kCodeBits, int kGroupPieces, bool kByBytes = false>
struct GroupForm {
  static constexpr int kBits = kCodeBits, kPieces = kGroupPieces, kBytes = 2 * stored_bits(kBits) * kPieces;
  static constexpr int kRun = dot_run(kBits) > 0 && dot_run(kBits) < kPieces ? dot_run(kBits) : kPieces;
  // Where 16 bits hold two lanes' sums, they are added first, which halves the widening.
  static constexpr bool kWidensLate = dot_run(kBits) >= 2 * kPieces;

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
  if constexpr (kBits == kE2m1Codes) {
    BITSMITH_UNROLL
    for (int r = 0; r < kQuads; ++r) {
      const GroupScales stored = load_e2m1_scales(weight, rows[r], first_group);
      to.scales[r] = stored.scales;
      to.biases[r] = stored.biases;
    }
  } else if (has_usual_scales(weight, rows[kQuads - 1], first_group)) {
    BITSMITH_UNROLL
    for (int r = 0; r < kQuads; ++r) {
      const GroupScales stored = load_usual_scales(weight, rows[r], first_group);
      to.scales[r] = stored.scales;
      to.biases[r] = stored.biases;
    }
  } else {
    load_any_scales(weight, rows, first_group, to);
  }
  transpose_quads(to.scales);
  transpose_quads(to.biases);
}

template <class Form>
BITSMITH_INLINE void dot_group(const VecI (&w)[kRowSets][Form::kPieces], const uint8_t* z, VecI (&dots)[kRowSets]) {
  VecI sums[kRowSets] = {}, running[kRowSets];
  BITSMITH_UNROLL
  for (int first = 0; first < Form::kPieces; first += Form::kRun) {
    BITSMITH_UNROLL
    for (VecI& value : running) value = VecI{};
    BITSMITH_UNROLL
    for (int p = first; p < first + Form::kRun; ++p) {
      VecI codes[kRowSets];
      BITSMITH_UNROLL
      for (int set = 0; set < kRowSets; ++set) codes[set] = w[set][p];
      dot<is_centred(Form::kBits)>(running, codes, broadcast_quad(z + 16 * p));
    }
    if constexpr (!Form::kWidensLate) widen(sums, running);
  }
  BITSMITH_UNROLL
  for (int set = 0; set < kRowSets; ++set) dots[set] = Form::kWidensLate ? running[set] : sums[set];
}

// From what dot_group gave for four groups to their totals, side by side in each quad.
template <class Form>
BITSMITH_INLINE VecI totals_of_groups(VecI a, VecI b, VecI c, VecI d) {
  if constexpr (Form::kWidensLate) {
    VecI sums[2] = {};
    widen(sums, {fold_in_quads<VecWords>(a, c), fold_in_quads<VecWords>(b, d)});
    return fold_in_quads(sums[0], sums[1]);
  }
  return sum_in_quads(a, b, c, d);
}

// Each quad walks its own part of the block's rows: a core draws more from memory on several streams than on one.
BITSMITH_INLINE int64_t rows_of_stream(const ProductBlock& block) { return (block.count + kStreams - 1) / kStreams; }

// Some of a block's tokens, up to kMostTokens, times one row of each stream after another.
template <class Form, int kMostTokens>
class RowStreams {
 public:
  BITSMITH_INLINE RowStreams(const ProductBlock& block, int64_t first_token, int64_t tokens)
      : block_(block), weight_(*block.weight), tokens_(tokens), groups_(weight_.cols / (16 * Form::kPieces)) {
    for (int64_t t = 0; t < tokens; ++t) {
      x_[t] = row_at<uint8_t>(block.x, first_token + t);
      y_[t] = row_at<float>(block.y, first_token + t);
      // Groups past a row's end have a scale of zero, and keep whatever is here.
      __builtin_memset(dots_[t], 0, sizeof(dots_[t]));
    }
  }

  BITSMITH_INLINE void multiply_row(int64_t index) {
    const int64_t apart = rows_of_stream(block_);
    int64_t rows[kRowSets][kQuads];
    const uint8_t* codes[kRowSets][kQuads];
    BITSMITH_UNROLL
    for (int r = 0; r < kStreams; ++r) {
      const int64_t row = rows[r / kQuads][r % kQuads] = block_.first + smaller(index + r * apart, block_.count - 1);
      codes[r / kQuads][r % kQuads] = weight_.values + row * weight_.row_bytes;
    }
    // Quad r of sums[set][t] gathers the product of rows[set][r] and token t.
    VecF sums[kRowSets][kMostTokens];
    for (int64_t t = 0; t < tokens(); ++t) {
      BITSMITH_UNROLL
      for (int set = 0; set < kRowSets; ++set) sums[set][t] = VecF{};
    }
    VecI next[Form::kPieces];
    if constexpr (kAhead) Form::unpack(codes[0], 0, next);
    for (int64_t first = 0; first < groups_; first += kLanes) {
      dot_groups(codes, first, next);
      BITSMITH_UNROLL
      for (int set = 0; set < kRowSets; ++set) scale_groups(rows[set], set, first, sums[set]);
    }
    for (int64_t t = 0; t < tokens(); ++t) {
      BITSMITH_UNROLL
      for (int r = 0; r < kStreams; ++r) {
        const float total = sum_quads(sums[r / kQuads][t])[4 * (r % kQuads)];
        const int64_t row = index + r * apart;
        if (row < block_.count) y_[t][row] = block_.accumulate ? y_[t][row] + total : total;
      }
    }
  }

 private:
  // A lone set is unpacked a group ahead: its long chain would otherwise fill the processor's queues.
  static constexpr bool kAhead = kRowSets == 1 && stored_bits(Form::kBits) != 4;

  BITSMITH_INLINE int64_t tokens() const { return kMostTokens <= kMostUnrolledTokens ? kMostTokens : tokens_; }

  // Up to kLanes groups.
  BITSMITH_INLINE void dot_groups(const uint8_t* const (&codes)[kRowSets][kQuads], int64_t first,
                                  VecI (&next)[Form::kPieces]) {
    const int64_t end = smaller(first + kLanes, groups_), count = tokens();
    for (int64_t group = first; group < end; ++group) {
      VecI w[kRowSets][Form::kPieces];
      BITSMITH_UNROLL
      for (int set = 0; set < kRowSets; ++set) {
        BITSMITH_UNROLL
        for (const uint8_t* row : codes[set]) {
          __builtin_prefetch(row + group * Form::kBytes + kCodePrefetchBytes);
          if constexpr (kFarPrefetchBytes > 0) __builtin_prefetch(row + group * Form::kBytes + kFarPrefetchBytes, 0, 2);
        }
        if constexpr (kAhead) {
          BITSMITH_UNROLL
          for (int p = 0; p < Form::kPieces; ++p) w[set][p] = next[p];
          Form::unpack(codes[set], smaller(group + 1, groups_ - 1), next);
        } else {
          Form::unpack(codes[set], group, w[set]);
        }
      }
      const auto dot_token = [&](int64_t t) BITSMITH_INLINE_LAMBDA {
        dot_group<Form>(w, x_[t] + group * 16 * Form::kPieces, dots_[t][group - first]);
      };
      if constexpr (kMostTokens <= kMostUnrolledTokens) {
        BITSMITH_UNROLL
        for (int t = 0; t < kMostTokens; ++t) dot_token(t);
      } else {
        for (int64_t t = 0; t < count; ++t) dot_token(t);
      }
    }
  }

  BITSMITH_INLINE void scale_groups(const int64_t (&rows)[kQuads], int set, int64_t first,
                                    VecF (&sums)[kMostTokens]) const {
    QuadScales stored;
    load_quad_scales<Form::kBits>(weight_, rows, first, stored);
    BITSMITH_UNROLL
    for (const int64_t row : rows) {
      const int64_t wanted =
          row * weight_.scale_row_bytes + (Form::kBits == kE2m1Codes ? 1 : 2) * first + kScalePrefetchBytes;
      __builtin_prefetch(weight_.scales + wanted);
      __builtin_prefetch(weight_.biases + wanted);
    }
    for (int64_t t = 0; t < tokens(); ++t) {
      VecF sum = sums[t];
      BITSMITH_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        if (kQuads > 2 && first + 4 * q >= groups_) break;
        const auto* four = dots_[t] + 4 * q;
        const VecF dots = to_float(totals_of_groups<Form>(four[0][set], four[1][set], four[2][set], four[3][set]));
        const uint8_t* floats = x_[t] + 4 * first + 16 * q;
        sum = fma(stored.biases[q], (VecF)broadcast_quad(floats + block_.layout.sums_offset), sum);
        sum = fma(dots, stored.scales[q] * (VecF)broadcast_quad(floats + block_.layout.scales_offset), sum);
      }
      sums[t] = sum;
    }
  }

  const ProductBlock& block_;
  const KernelWeight& weight_;
  int64_t tokens_, groups_;
  const uint8_t* x_[kMostTokens];
  float* y_[kMostTokens];
  VecI dots_[kMostTokens][kLanes][kRowSets];
};

// Rows [begin, end) of each stream.
template <class Form, int kMostTokens>
__attribute__((noinline)) void stream_rows(const ProductBlock& block, int64_t first_token, int64_t tokens,
                                           int64_t begin, int64_t end) {
  RowStreams<Form, kMostTokens> streams(block, first_token, tokens);
  for (int64_t i = begin; i < end; ++i) streams.multiply_row(i);
}

// The first rows, which no earlier row has asked for. An expert is only some ten microseconds of work.
void request_start(const ProductBlock& block) {
  const KernelWeight& weight = *block.weight;
  for (int r = 0; r < kStreams; ++r) {
    const int64_t row = block.first + r * rows_of_stream(block);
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
  const int64_t rows = rows_of_stream(block);
  if (block.tokens <= kMostUnrolledTokens) {
    return with_constant<kMostUnrolledTokens>(
        block.tokens, [&](auto tokens) { stream_rows<Form, tokens.value>(block, 0, tokens.value, 0, rows); });
  }
  // With more tokens than one pass takes, a few rows at a time stay in the cache for all passes.
  const int64_t run = block.tokens <= kMostDecodeTokens ? rows : 32 / kStreams;
  for (int64_t begin = 0; begin < rows; begin += run) {
    for (int64_t t = 0, tile = 0; t < block.tokens; t += tile) {
      tile = next_tile(block.tokens - t, kMostDecodeTokens);
      stream_rows<Form, kMostDecodeTokens>(block, t, tile, begin, smaller(begin + run, rows));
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

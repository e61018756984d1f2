// Stored weights to floats, and float activations to int8.
#include "backend/constants.h"
#include "backend/cpu/kernels/codes.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

BITSMITH_INLINE VecF splat_stored(DType type, const uint8_t* from) {
  if (type == DType::kF32) return splat(load<float>(from));
  const VecHalf halves = VecHalf{} + load<uint16_t>(from);
  return type == DType::kBf16 ? load_as<DType::kBf16>(&halves) : load_as<DType::kF16>(&halves);
}

template <DType kType>
void decode_dense(const uint8_t* from, int64_t count, float* out) {
  constexpr int64_t kSize = size_of(kType);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, load_as<kType>(from + i * kSize));
  if (i < count) store_first(out + i, load_short(kType, from + i * kSize, (count - i) * kSize), count - i);
}

// With its exponent one bit wider, a code is a 16-bit float of 1/256 its value. Only NaN needs more.
BITSMITH_INLINE VecF fp8_values(const uint8_t* from) {
#if defined(__AVX512F__)
  const auto codes = (VecHalf)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__AVX2__)
  const auto codes = (VecHalf)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  using Codes = int8_t __attribute__((vector_size(kLanes)));
  const auto codes = __builtin_convertvector(load<Codes>(from), VecHalf);
#endif
  const VecHalf shifted = codes << 7 & 0xBF80, halves = shifted | (((shifted & 0x3F80) + 0x80) & 0x4000);
  return load_as<DType::kF16>(&halves) * 256;
}

void decode_fp8(const KernelWeight& weight, int64_t row, int64_t first_col, int64_t count, float* out) {
  const uint8_t* codes = weight.values + row * weight.row_bytes + first_col;
  const uint8_t* scales = weight.scales + (weight.first_row + row) / weight.block_rows * weight.scale_row_bytes;
  for (int64_t i = 0, block = first_col / weight.group; i < count; ++block) {
    const VecF scale = splat_stored(weight.scale_type, scales + block * size_of(weight.scale_type));
    const int64_t end = smaller(count, (block + 1) * weight.group - first_col);
    for (; i + kLanes <= end; i += kLanes) store(out + i, fp8_values(codes + i) * scale);
    if (i < end) {
      uint8_t padded[kLanes] = {};
      __builtin_memcpy(padded, codes + i, end - i);
      store_first(out + i, fp8_values(padded) * scale, end - i);
      i = end;
    }
  }
}

template <int kBits>
BITSMITH_INLINE GroupScales splat_group(const KernelWeight& weight, int64_t row, int64_t group) {
  if constexpr (kBits == kE2m1Codes) return e2m1_scales(VecI{} + weight.scales[row * weight.scale_row_bytes + group]);
  const int64_t offset = row * weight.scale_row_bytes + group * size_of(weight.scale_type);
  return {splat_stored(weight.scale_type, weight.scales + offset),
          splat_stored(weight.scale_type, weight.biases + offset)};
}

template <int kBits>
void decode_affine(const KernelWeight& weight, int64_t row, int64_t first_col, int64_t count, float* out) {
  const uint8_t* codes = weight.values + row * weight.row_bytes;
  const int group_shift = __builtin_ctz(weight.group);
  const int64_t end = first_col + count;
  // Here each quad takes its own run of 32 codes from the one row.
  for (int64_t col = first_col; col < end;) {
    const uint8_t* runs[kQuads];
    BITSMITH_UNROLL
    for (int q = 0; q < kQuads; ++q) runs[q] = codes + smaller(col + 32 * q, end - 32) / 8 * stored_bits(kBits);
    VecI pieces[2];
    unpack<kBits>(runs, 0, pieces);
    if constexpr (code_order(kBits) == CodeOrder::kByNibbles) interleave_pieces(pieces[0], pieces[1]);
    if constexpr (code_order(kBits) == CodeOrder::kByPairs && kSwapsPairs) {
      for (VecI& piece : pieces) piece = (VecI)swap_pairs((VecWords)piece);
    }
    const auto* bytes = reinterpret_cast<const uint8_t*>(pieces);
    for (int q = 0; q < kQuads && col < end; ++q, col += 32, out += 32) {
      const auto [scale, bias] = splat_group<kBits>(weight, row, col >> group_shift);
      BITSMITH_UNROLL
      for (int i = 0; i < 32; i += kLanes) {
        store(out + i, scale * to_float(load_bytes(bytes + i / 16 * sizeof(VecI) + 16 * q + i % 16)) + bias);
      }
    }
  }
}

// 32 values.
BITSMITH_INLINE void store_as_bytes(uint8_t* to, const VecI (&values)[32 / kLanes]) {
#if defined(__AVX512F__)
  store(to, _mm512_cvtepi32_epi8((__m512i)values[0]));
  store(to + 16, _mm512_cvtepi32_epi8((__m512i)values[1]));
#elif defined(__AVX2__)
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]),
                                           _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]));
  store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
  BITSMITH_UNROLL
  for (int i = 0; i < 32; i += 2 * kLanes) {
    using Bytes = uint8_t __attribute__((vector_size(2 * kLanes)));
    const auto shorts = __builtin_shufflevector((VecWords)values[i / kLanes], (VecWords)values[i / kLanes + 1], 0, 2, 4,
                                                6, 8, 10, 12, 14);
    store(to + i, __builtin_convertvector(shorts, Bytes));
  }
#endif
}

BITSMITH_INLINE void order_by_nibbles(uint8_t* z) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  const auto a = load<Bytes>(z), b = load<Bytes>(z + 16);
  store(z, __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30));
  store(z + 16, __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31));
}

}  // namespace

void decode(const KernelWeight& weight, int64_t row, int64_t first_col, int64_t count, float* out) {
  const uint8_t* values = weight.values + row * weight.row_bytes;
  switch (weight.type) {
    case DType::kF32: return decode_dense<DType::kF32>(values + 4 * first_col, count, out);
    case DType::kF16: return decode_dense<DType::kF16>(values + 2 * first_col, count, out);
    case DType::kBf16: return decode_dense<DType::kBf16>(values + 2 * first_col, count, out);
    case DType::kFp8: return decode_fp8(weight, row, first_col, count, out);
    default:
      return with_bits(weight.bits, [&](auto bits) { decode_affine<bits.value>(weight, row, first_col, count, out); });
  }
}

void quantize(const float* x, int64_t first_col, int64_t count, const Int8Layout& layout, uint8_t* row) {
  auto* scales = reinterpret_cast<float*>(row + layout.scales_offset);
  auto* sums = reinterpret_cast<float*>(row + layout.sums_offset);
  const int width = layout.group;
  const int64_t first_group = first_col / width, end = first_group + count / width;
  // Each loop goes through all groups, since within a group every step waits for the one before.
  for (int64_t group = first_group; group < end; ++group) {
    const float* values = x + (group - first_group) * width;
    VecF magnitudes = splat(kSmallestInt8Range);
    for (int part = 0; part < width; part += 32) {
      BITSMITH_UNROLL
      for (int i = 0; i < 32; i += kLanes) magnitudes = max(magnitudes, abs(load(values + part + i)));
    }
    const float largest = max_lane(magnitudes);
    scales[group] = largest / 127;
    sums[group] = 127 / largest;  // for the next loop
  }
  for (int64_t group = first_group; group < end; ++group) {
    const float *values = x + (group - first_group) * width, inverse = sums[group];
    VecF sum{};
    for (int part = 0; part < width; part += 32) {
      VecI z[32 / kLanes];
      VecF total{};  // in floats, so that a NaN reaches the product
      BITSMITH_UNROLL
      for (int v = 0; v < 32 / kLanes; ++v) {
        const VecF rounded = round(load(values + part + v * kLanes) * inverse);
        z[v] = round_to_int(rounded);
        total += rounded;
      }
      store_as_bytes(row + group * width + part, z);
      sum += total;
    }
    sums[group] = scales[group] * sum_lanes(sum);
  }
  for (uint8_t* z = row + first_col; z < row + first_col + count; z += 32) {
    if (layout.order == CodeOrder::kByNibbles) order_by_nibbles(z);
    if (layout.order == CodeOrder::kByPairs && kSwapsPairs) store(z, swap_pairs(load<VecWords>(z)));
  }
  for (int64_t group = first_group; group < end; ++group)
    row[layout.headroom_offset + group] = has_headroom(row + group * width, width) ? 1 : 0;
  if (first_col + count < layout.cols) return;
  for (int64_t group = end; group % 16 != 0; ++group) scales[group] = sums[group] = 0;
}

}  // namespace bitsmith::BITSMITH_ISA

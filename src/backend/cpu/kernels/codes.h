#pragma once

#include "backend/cpu/kernels/floats.h"
#include "backend/cpu/kernels/unpack.h"

// What the affine kernels share: the dot product of codes and activations, and the groups' scales.
namespace bitsmith::BITSMITH_ISA {

// x86 without VNNI multiplies bytes in pairs, into 16 bits, and widens the sums in a second step.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
#define BITSMITH_DOT_BY_PAIRS
#endif

// A pair's product saturates on codes above 127, and Arm's takes signed bytes. There, 8-bit codes are centred
// by subtracting 128, and 128 scales are added to the bias.
#if defined(BITSMITH_DOT_BY_PAIRS) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool is_centred(int bits) { return bits == 8; }
#else
constexpr bool is_centred(int) { return false; }
#endif

template <int kBits, int kPieces>
BITSMITH_INLINE void unpack_for_dot(const uint8_t* const* rows, int64_t offset, VecI (&pieces)[kPieces]) {
  unpack<kBits>(rows, offset, pieces);
  if constexpr (is_centred(kBits)) {
    BITSMITH_UNROLL
    for (VecI& piece : pieces) piece = (VecI)((VecU)piece ^ 0x80808080U);
  }
}

#if defined(BITSMITH_DOT_BY_PAIRS) && defined(__AVX512F__)
template <bool kCentred>
BITSMITH_INLINE VecWords multiply_pairs(VecI codes, VecI z) {
  const auto a = (__m512i)codes, b = (__m512i)z;
  if constexpr (!kCentred) return (VecWords)_mm512_maddubs_epi16(a, b);
  return (VecWords)_mm512_maddubs_epi16(_mm512_abs_epi8(a),
                                        _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), __m512i{}, b));
}
BITSMITH_INLINE VecI widen_pairs(VecWords pairs) {
  return (VecI)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}
#elif defined(BITSMITH_DOT_BY_PAIRS)
template <bool kCentred>
BITSMITH_INLINE VecWords multiply_pairs(VecI codes, VecI z) {
  const auto a = (__m256i)codes, b = (__m256i)z;
  if constexpr (!kCentred) return (VecWords)_mm256_maddubs_epi16(a, b);
  return (VecWords)_mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
}
BITSMITH_INLINE VecI widen_pairs(VecWords pairs) {
  return (VecI)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
#endif

// Adds to each lane of `sum` the products of its four codes and four activations.
template <bool kCentred>
BITSMITH_INLINE VecI dot(VecI sum, VecI codes, VecI z) {
#if defined(__AVX512VNNI__)
  // GCC 12 copies the sum to another register around the intrinsic, which halves a tile's speed.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(z));
  return sum;
#elif defined(BITSMITH_DOT_BY_PAIRS)
  return sum + widen_pairs(multiply_pairs<kCentred>(codes, z));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)z);
#else
  // A code times an activation fits in 16 bits.
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Words = uint16_t __attribute__((vector_size(16)));
  const auto even = (VecU)((Shorts)((Words)codes & 255) * ((Shorts)((Words)z << 8) >> 8));
  const auto odd = (VecU)((Shorts)((Words)codes >> 8) * ((Shorts)z >> 8));
  return sum + ((VecI)even >> 16) + ((VecI)(even << 16) >> 16) + ((VecI)odd >> 16) + ((VecI)(odd << 16) >> 16);
#endif
}

// Two dots. Codes of up to 6 bits leave room to add the 16-bit sums before widening them.
template <bool kCentred>
BITSMITH_INLINE VecI dot(VecI sum, VecI codes0, VecI z0, VecI codes1, VecI z1) {
#if defined(BITSMITH_DOT_BY_PAIRS)
  if constexpr (!kCentred)
    return sum + widen_pairs(multiply_pairs<false>(codes0, z0) + multiply_pairs<false>(codes1, z1));
#endif
  return dot<kCentred>(dot<kCentred>(sum, codes0, z0), codes1, z1);
}

struct GroupScales {
  VecF scales, biases;
};

// For kLanes groups of activations from `first_group` on. Lanes past the row's end hold the next row's, or zero.
BITSMITH_INLINE GroupScales load_group_scales(const KernelWeight& weight, int64_t row, int64_t first_group) {
  const bool doubled = weight.group == 128;
  const int64_t size = size_of(weight.scale_type);
  const int64_t offset = row * weight.scale_row_bytes + (doubled ? first_group / 2 : first_group) * size;
  const int64_t left = weight.scale_bytes - offset;
  GroupScales result;
  if (__builtin_expect(left >= kLanes * size, 1)) {
    result = {load_as(weight.scale_type, weight.scales + offset), load_as(weight.scale_type, weight.biases + offset)};
  } else {
    result = {load_short(weight.scale_type, weight.scales + offset, left),
              load_short(weight.scale_type, weight.biases + offset, left)};
  }
  if (doubled) result = {double_lanes(result.scales), double_lanes(result.biases)};
  if (is_centred(weight.bits)) result.biases += 128.F * result.scales;
  return result;
}

// Calls body(Constant<bits>).
template <class Body>
BITSMITH_INLINE void with_bits(int bits, const Body& body) {
  switch (bits) {
    case 2: return body(Constant<2>{});
    case 3: return body(Constant<3>{});
    case 4: return body(Constant<4>{});
    case 5: return body(Constant<5>{});
    case 6: return body(Constant<6>{});
    default: return body(Constant<8>{});
  }
}

}  // namespace bitsmith::BITSMITH_ISA

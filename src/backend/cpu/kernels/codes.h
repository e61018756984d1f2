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

// The column, within its group, of the four inputs that a prompt takes at a step. Going across the pieces first lets
// has_headroom add whole vectors.
constexpr int column_of_step(int step, int width) { return step % (width / 16) * 16 + step / (width / 16) * 4; }

// Products of codes and activations gather in two steps, for several vectors of codes at once. `dot` adds those of each
// lane's four bytes to a running value, and after at most dot_run of them `widen` adds that to the lane's 32-bit sum.
#if defined(BITSMITH_DOT_BY_PAIRS)

// The 16 bits hold run · 2 · 127 · (2^bits − 1).
constexpr int dot_run(int bits) { return bits == 5 || bits == kE2m1Codes ? 4 : bits <= 4 ? 8 : bits == 6 ? 2 : 1; }

// Nearly every group of activations has headroom: over each four steps, those of one sign that share 16 bits add up
// to at most half of what they could. Its runs may then be twice as long, and the sums are the same.
BITSMITH_INLINE bool has_headroom(const uint8_t* z, int width) {
  constexpr int16_t kMostSum = 32767 / 63;
  using Shorts = int16_t __attribute__((vector_size(16)));
  Shorts above{}, total{};
  for (int i = 0; i < width; i += 16) {
    above += (Shorts)_mm_maddubs_epi16(_mm_set1_epi8(1), _mm_max_epi8(load<__m128i>(z + i), __m128i{}));
    total += (Shorts)_mm_maddubs_epi16(_mm_set1_epi8(1), load<__m128i>(z + i));
  }
  if (width == 32) {
    above += (Shorts)_mm_shuffle_epi32((__m128i)above, 0xB1);
    total += (Shorts)_mm_shuffle_epi32((__m128i)total, 0xB1);
  }
  return _mm_movemask_epi8((__m128i)((above > kMostSum) | (above - total > kMostSum))) == 0;
}

template <bool kCentred>
BITSMITH_INLINE VecI multiply_bytes(VecI codes, VecI z) {
#if defined(__AVX512F__)
  const auto a = (__m512i)codes, b = (__m512i)z;
  return (VecI)(kCentred ? _mm512_maddubs_epi16(_mm512_abs_epi8(a),
                                                _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), __m512i{}, b))
                         : _mm512_maddubs_epi16(a, b));
#else
  const auto a = (__m256i)codes, b = (__m256i)z;
  return (VecI)(kCentred ? _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a))
                         : _mm256_maddubs_epi16(a, b));
#endif
}

// Keeps a tile's steps in the order written. Left to reorder them, GCC keeps every product at once, on the stack.
BITSMITH_INLINE VecI in_order(VecI value) {
  asm volatile("" : "+v"(value));
  return value;
}

// Zen 3 keeps more of its units busy when the products come before the sums.
template <bool kCentred, int kCount>
BITSMITH_INLINE void dot(VecI (&running)[kCount], const VecI (&codes)[kCount], VecI z) {
  VecI pairs[kCount];
  BITSMITH_UNROLL
  for (int i = 0; i < kCount; ++i) pairs[i] = in_order(multiply_bytes<kCentred>(codes[i], z));
  BITSMITH_UNROLL
  for (int i = 0; i < kCount; ++i) running[i] = in_order((VecI)((VecWords)running[i] + (VecWords)pairs[i]));
}

template <int kCount>
BITSMITH_INLINE void widen(VecI (&sums)[kCount], const VecI (&running)[kCount]) {
  VecI wide[kCount];
  BITSMITH_UNROLL
  for (int i = 0; i < kCount; ++i) wide[i] = in_order(dot_halves(running[i], VecI{} + 0x00010001));
  BITSMITH_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] = in_order(sums[i] + wide[i]);
}

#else

// No limit: the running value is the sum already.
constexpr int dot_run(int) { return 0; }

BITSMITH_INLINE bool has_headroom(const uint8_t*, int) { return false; }
BITSMITH_INLINE VecI in_order(VecI value) { return value; }

#if !defined(__AVX512VNNI__) && !defined(__ARM_FEATURE_DOTPROD)
BITSMITH_INLINE VecI dot_bytes(VecI sum, VecI codes, VecI z) {
  // A code times an activation fits in 16 bits.
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Words = uint16_t __attribute__((vector_size(16)));
  const auto even = (VecU)((Shorts)((Words)codes & 255) * ((Shorts)((Words)z << 8) >> 8));
  const auto odd = (VecU)((Shorts)((Words)codes >> 8) * ((Shorts)z >> 8));
  return sum + ((VecI)even >> 16) + ((VecI)(even << 16) >> 16) + ((VecI)odd >> 16) + ((VecI)(odd << 16) >> 16);
}
#endif

template <bool kCentred, int kCount>
BITSMITH_INLINE void dot(VecI (&running)[kCount], const VecI (&codes)[kCount], VecI z) {
  BITSMITH_UNROLL
  for (int i = 0; i < kCount; ++i) running[i] = dot_bytes(running[i], codes[i], z);
}

template <int kCount>
BITSMITH_INLINE void widen(VecI (&sums)[kCount], const VecI (&running)[kCount]) {
  BITSMITH_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] += running[i];
}

#endif

struct GroupScales {
  VecF scales, biases;
};

// MXFP4's scale bytes, 2^(byte − 127), for the codes of look_up_e2m1.
BITSMITH_INLINE GroupScales e2m1_scales(VecI bytes) {
  const VecF halves = (VecF)(bytes == 0 ? VecI{} + (1 << 22) : bytes << 23) * 0.5F;
  return {halves, -12.F * halves};
}

BITSMITH_INLINE GroupScales load_e2m1_scales(const KernelWeight& weight, int64_t row, int64_t first_group) {
  const int64_t offset = row * weight.scale_row_bytes + first_group, left = weight.scale_bytes - offset;
  if (__builtin_expect(left >= kLanes, 1)) return e2m1_scales(load_bytes(weight.scales + offset));
  uint8_t padded[kLanes] = {};
  for (int64_t i = 0; i < left; ++i) padded[i] = weight.scales[offset + i];
  return e2m1_scales(load_bytes(padded));
}

// For kLanes groups of activations from `first_group` on. Lanes past the row's end hold the next row's, or zero.
BITSMITH_INLINE GroupScales load_group_scales(const KernelWeight& weight, int64_t row, int64_t first_group) {
  if (weight.bits == kE2m1Codes) return load_e2m1_scales(weight, row, first_group);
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

// Whether rows up to `last_row` can take load_usual_scales, which has none of load_group_scales' branches. Short rows
// would spend a third of their time there.
BITSMITH_INLINE bool has_usual_scales(const KernelWeight& weight, int64_t last_row, int64_t first_group) {
  return weight.scale_type == DType::kBf16 && weight.group != 128 && !is_centred(weight.bits) &&
         last_row * weight.scale_row_bytes + 2 * (first_group + kLanes) <= weight.scale_bytes;
}

BITSMITH_INLINE GroupScales load_usual_scales(const KernelWeight& weight, int64_t row, int64_t first_group) {
  const int64_t offset = row * weight.scale_row_bytes + 2 * first_group;
  return {load_as<DType::kBf16>(weight.scales + offset), load_as<DType::kBf16>(weight.biases + offset)};
}

// Calls body(Constant<bits>).
template <class Body>
BITSMITH_INLINE void with_bits(int bits, const Body& body) {
  switch (bits) {
    case kE2m1Codes: return body(Constant<kE2m1Codes>{});
    case 2: return body(Constant<2>{});
    case 3: return body(Constant<3>{});
    case 4: return body(Constant<4>{});
    case 5: return body(Constant<5>{});
    case 6: return body(Constant<6>{});
    default: return body(Constant<8>{});
  }
}

}  // namespace bitsmith::BITSMITH_ISA

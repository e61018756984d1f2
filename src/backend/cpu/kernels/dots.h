#pragma once

#include "backend/cpu/kernels/unpack.h"

// The dot products of unpacked codes and int8 activations.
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

}  // namespace bitsmith::BITSMITH_ISA

#pragma once

#include "backend/cpu/kernels/kernels.h"

// A vector seen as 128-bit quads. The affine kernels keep a different weight row in each quad.
namespace bitsmith::BITSMITH_ISA {

inline constexpr int kQuads = kLanes / 4;

// broadcast_quad: the same 16 bytes in every quad.
// transpose_quads: quad j of vector i trades places with quad i of vector j.
// zip_quads_low and _high: a0 b0 a1 b1, or a2 b2 a3 b3, inside each quad.
#if defined(__AVX512F__)

BITSMITH_INLINE VecI broadcast_quad(const void* from) { return (VecI)_mm512_broadcast_i32x4(load<__m128i>(from)); }
BITSMITH_INLINE VecF zip_quads_low(VecF a, VecF b) { return _mm512_unpacklo_ps(a, b); }
BITSMITH_INLINE VecF zip_quads_high(VecF a, VecF b) { return _mm512_unpackhi_ps(a, b); }
BITSMITH_INLINE void transpose_quads(VecF (&v)[kQuads]) {
  const VecF a = _mm512_shuffle_f32x4(v[0], v[1], 0x44), b = _mm512_shuffle_f32x4(v[2], v[3], 0x44);
  const VecF c = _mm512_shuffle_f32x4(v[0], v[1], 0xEE), d = _mm512_shuffle_f32x4(v[2], v[3], 0xEE);
  v[0] = _mm512_shuffle_f32x4(a, b, 0x88);
  v[1] = _mm512_shuffle_f32x4(a, b, 0xDD);
  v[2] = _mm512_shuffle_f32x4(c, d, 0x88);
  v[3] = _mm512_shuffle_f32x4(c, d, 0xDD);
}

#elif defined(__AVX2__)

BITSMITH_INLINE VecI broadcast_quad(const void* from) { return (VecI)_mm256_broadcastsi128_si256(load<__m128i>(from)); }
BITSMITH_INLINE VecF zip_quads_low(VecF a, VecF b) { return _mm256_unpacklo_ps(a, b); }
BITSMITH_INLINE VecF zip_quads_high(VecF a, VecF b) { return _mm256_unpackhi_ps(a, b); }
BITSMITH_INLINE void transpose_quads(VecF (&v)[kQuads]) {
  const VecF first = _mm256_permute2f128_ps(v[0], v[1], 0x20);
  v[1] = _mm256_permute2f128_ps(v[0], v[1], 0x31);
  v[0] = first;
}

#else

BITSMITH_INLINE VecI broadcast_quad(const void* from) { return load<VecI>(from); }
BITSMITH_INLINE VecF zip_quads_low(VecF a, VecF b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); }
BITSMITH_INLINE VecF zip_quads_high(VecF a, VecF b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); }
BITSMITH_INLINE void transpose_quads(VecF (&)[kQuads]) {}

#endif

// The first lane of each quad becomes the quad's sum.
BITSMITH_INLINE VecF sum_quads(VecF value) {
  const VecF halves = zip_quads_low(value, value) + zip_quads_high(value, value);
  return halves + zip_quads_high(halves, halves);
}

// Inside each quad: a0 + a2, b0 + b2, a1 + a3, b1 + b3, added as the lanes of Vec.
template <class Vec = VecI>
BITSMITH_INLINE VecI fold_in_quads(VecI a, VecI b) {
  return (VecI)((Vec)zip_quads_low((VecF)a, (VecF)b) + (Vec)zip_quads_high((VecF)a, (VecF)b));
}

// Inside each quad, lane i becomes the sum of vector i's lanes.
BITSMITH_INLINE VecI sum_in_quads(VecI a, VecI b, VecI c, VecI d) {
#if defined(__ARM_FEATURE_DOTPROD)
  return vpaddq_s32(vpaddq_s32(a, b), vpaddq_s32(c, d));
#else
  return fold_in_quads(fold_in_quads(a, c), fold_in_quads(b, d));
#endif
}

// Inside each quad, lane j of vector i trades places with lane i of vector j.
BITSMITH_INLINE void transpose_in_quads(VecF (&v)[4]) {
  const VecF a = zip_quads_low(v[0], v[2]), b = zip_quads_low(v[1], v[3]);
  const VecF c = zip_quads_high(v[0], v[2]), d = zip_quads_high(v[1], v[3]);
  v[0] = zip_quads_low(a, b);
  v[1] = zip_quads_high(a, b);
  v[2] = zip_quads_low(c, d);
  v[3] = zip_quads_high(c, d);
}

BITSMITH_INLINE void transpose(VecF (&rows)[kLanes]) {
  VecF blocks[4][kQuads];
  BITSMITH_UNROLL
  for (int q = 0; q < kQuads; ++q) {
    VecF four[4] = {rows[4 * q], rows[4 * q + 1], rows[4 * q + 2], rows[4 * q + 3]};
    transpose_in_quads(four);
    BITSMITH_UNROLL
    for (int i = 0; i < 4; ++i) blocks[i][q] = four[i];
  }
  BITSMITH_UNROLL
  for (int i = 0; i < 4; ++i) {
    transpose_quads(blocks[i]);
    BITSMITH_UNROLL
    for (int q = 0; q < kQuads; ++q) rows[4 * q + i] = blocks[i][q];
  }
}

}  // namespace bitsmith::BITSMITH_ISA

#pragma once

// Thin vector types for kernel files, which are compiled once for each instruction set. Everything they
// define stays in bitsmith::BITSMITH_ISA, and they call no library template or shared inline function:
// the linker could otherwise hand its AVX-512 copy to every caller.

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define BITSMITH_INLINE inline __attribute__((always_inline))

namespace bitsmith::BITSMITH_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

// Arithmetic, comparisons, ?: and [] work lane by lane. A cast between two of one size keeps the bits.
using VecF = float __attribute__((vector_size(4 * kLanes)));
using VecI = int32_t __attribute__((vector_size(4 * kLanes)));
using VecU = uint32_t __attribute__((vector_size(4 * kLanes)));
using VecHalf = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class Vec = VecF>
BITSMITH_INLINE Vec load(const void* from) {
  Vec value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

template <class Vec>
BITSMITH_INLINE void store(void* to, Vec value) {
  __builtin_memcpy(to, &value, sizeof(value));
}

BITSMITH_INLINE VecF splat(float value) { return value - VecF{}; }
BITSMITH_INLINE VecF to_float(VecI value) { return __builtin_convertvector(value, VecF); }
BITSMITH_INLINE VecF abs(VecF value) { return (VecF)((VecU)value & 0x7FFFFFFFU); }

// These two touch only the first `count` values; the other lanes load as zero.
BITSMITH_INLINE VecF load_first(const float* from, int64_t count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
#else
  VecF value{};
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
#endif
}

BITSMITH_INLINE void store_first(float* to, VecF value, int64_t count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), value);
#else
  for (int i = 0; i < count; ++i) to[i] = value[i];
#endif
}

// fma(a, b, c) is a·b + c, rounded once where the instruction exists. round and round_to_int take ties to even.
#if defined(__AVX512F__)
BITSMITH_INLINE VecF fma(VecF a, VecF b, VecF c) { return _mm512_fmadd_ps(a, b, c); }
BITSMITH_INLINE VecF min(VecF a, VecF b) { return _mm512_min_ps(a, b); }
BITSMITH_INLINE VecF max(VecF a, VecF b) { return _mm512_max_ps(a, b); }
BITSMITH_INLINE VecF round(VecF value) { return _mm512_roundscale_ps(value, _MM_FROUND_NO_EXC); }
BITSMITH_INLINE VecI round_to_int(VecF value) { return (VecI)_mm512_cvtps_epi32(value); }
BITSMITH_INLINE float sum_lanes(VecF value) { return _mm512_reduce_add_ps(value); }
BITSMITH_INLINE float max_lane(VecF value) { return _mm512_reduce_max_ps(value); }
#elif defined(__AVX2__)
BITSMITH_INLINE VecF fma(VecF a, VecF b, VecF c) { return _mm256_fmadd_ps(a, b, c); }
BITSMITH_INLINE VecF min(VecF a, VecF b) { return _mm256_min_ps(a, b); }
BITSMITH_INLINE VecF max(VecF a, VecF b) { return _mm256_max_ps(a, b); }
BITSMITH_INLINE VecF round(VecF value) { return _mm256_round_ps(value, _MM_FROUND_NO_EXC); }
BITSMITH_INLINE VecI round_to_int(VecF value) { return (VecI)_mm256_cvtps_epi32(value); }
BITSMITH_INLINE float sum_lanes(VecF value) {
  __m128 half = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}
BITSMITH_INLINE float max_lane(VecF value) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return half[0] > half[1] ? half[0] : half[1];
}
#elif defined(__ARM_FEATURE_DOTPROD)
BITSMITH_INLINE VecF fma(VecF a, VecF b, VecF c) { return vfmaq_f32(c, a, b); }
BITSMITH_INLINE VecF min(VecF a, VecF b) { return a < b ? a : b; }
BITSMITH_INLINE VecF max(VecF a, VecF b) { return a > b ? a : b; }
BITSMITH_INLINE VecF round(VecF value) { return vrndnq_f32(value); }
BITSMITH_INLINE VecI round_to_int(VecF value) { return vcvtnq_s32_f32(value); }
BITSMITH_INLINE float sum_lanes(VecF value) { return vaddvq_f32(value); }
BITSMITH_INLINE float max_lane(VecF value) { return vmaxvq_f32(value); }
#else
BITSMITH_INLINE VecF fma(VecF a, VecF b, VecF c) { return a * b + c; }
BITSMITH_INLINE VecF min(VecF a, VecF b) { return a < b ? a : b; }
BITSMITH_INLINE VecF max(VecF a, VecF b) { return a > b ? a : b; }
BITSMITH_INLINE VecF round(VecF value) {
  // At 2^23 a float has no fraction left, so adding it rounds.
  const VecF rounded = (abs(value) + 0x1p23F) - 0x1p23F;
  return abs(value) < 0x1p23F ? (VecF)((VecU)rounded | ((VecU)value & 0x80000000U)) : value;
}
BITSMITH_INLINE VecI round_to_int(VecF value) { return __builtin_convertvector(round(value), VecI); }
BITSMITH_INLINE float sum_lanes(VecF value) { return (value[0] + value[2]) + (value[1] + value[3]); }
BITSMITH_INLINE float max_lane(VecF value) {
  const VecF pairs = max(value, VecF{value[2], value[3], value[0], value[1]});
  return pairs[0] > pairs[1] ? pairs[0] : pairs[1];
}
#endif

// Adds the products of each lane's four bytes. Those of `codes` are unsigned on x86, and all others are signed.
#if defined(__AVX512VNNI__)
BITSMITH_INLINE VecI dot_bytes(VecI sum, VecI codes, VecI factors) {
  // GCC 12 copies the sum to another register around the intrinsic, which halves a tile's speed.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(factors));
  return sum;
}
#elif defined(__ARM_FEATURE_DOTPROD)
BITSMITH_INLINE VecI dot_bytes(VecI sum, VecI codes, VecI factors) {
  return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)factors);
}
#endif

// dot_halves adds the products of each lane's two signed halves. widen_pair puts two bytes into every lane's halves.
#if defined(__AVX512F__)
BITSMITH_INLINE VecI dot_halves(VecI a, VecI b) { return (VecI)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
BITSMITH_INLINE VecI widen_pair(const int8_t* two) {
  return (VecI)_mm512_cvtepi8_epi16(_mm256_set1_epi16(load<int16_t>(two)));
}
#elif defined(__AVX2__)
BITSMITH_INLINE VecI dot_halves(VecI a, VecI b) { return (VecI)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
BITSMITH_INLINE VecI widen_pair(const int8_t* two) {
  return (VecI)_mm256_cvtepi8_epi16(_mm_set1_epi16(load<int16_t>(two)));
}
#endif

}  // namespace bitsmith::BITSMITH_ISA

#pragma once

#include "backend/cpu/kernels/floats.h"

// Products of 16-bit integers, two in each lane: twice the work of a float instruction, on half the bytes.
namespace bitsmith::BITSMITH_ISA {

using VecShorts = int16_t __attribute__((vector_size(4 * kLanes)));

// kLanes pairs, widened if they are bytes.
BITSMITH_INLINE VecShorts load_pairs(const int16_t* from) { return load<VecShorts>(from); }

BITSMITH_INLINE VecShorts load_pairs(const int8_t* from) {
#if defined(__AVX512F__)
  return (VecShorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (VecShorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vmovl_s8(vld1_s8(from));
#else
  using HalfBytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<HalfBytes>(from), VecShorts);
#endif
}

// The values must fit in 16 bits.
BITSMITH_INLINE void store_as_shorts(int16_t* to, VecI first, VecI second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  store(to, _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), 0xD8));
#else
  store(to, __builtin_convertvector(first, VecHalf));
  store(to + kLanes, __builtin_convertvector(second, VecHalf));
#endif
}

// For each lane, a running sum of both its products.
struct PairSums {
#if defined(__ARM_FEATURE_DOTPROD)
  int32x4_t low, high;

  BITSMITH_INLINE void add(VecShorts a, VecShorts b) {
    low = vmlal_s16(low, vget_low_s16(a), vget_low_s16(b));
    high = vmlal_high_s16(high, a, b);
  }
  BITSMITH_INLINE VecI total() const { return vpaddq_s32(low, high); }
#else
  VecI sum;

  BITSMITH_INLINE void add(VecShorts a, VecShorts b) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX2__)
    sum += dot_halves((VecI)a, (VecI)b);
#else
    sum += ((VecI)((VecU)a << 16) >> 16) * ((VecI)((VecU)b << 16) >> 16) + ((VecI)a >> 16) * ((VecI)b >> 16);
#endif
  }
  BITSMITH_INLINE VecI total() const { return sum; }
#endif
};

}  // namespace bitsmith::BITSMITH_ISA

#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "base/simd_exp.h"

// Loading, storing and rearranging vectors of floats, and the functions of one value.
namespace bitsmith::BITSMITH_ISA {

constexpr int64_t size_of(DType type) { return type == DType::kF32 ? 4 : 2; }

// kLanes unsigned bytes.
BITSMITH_INLINE VecI load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (VecI)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
  return (VecI)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return VecI{from[0], from[1], from[2], from[3]};
#endif
}

BITSMITH_INLINE VecU load_halves(const void* from) {
#if defined(__AVX512F__)
  return (VecU)_mm512_cvtepu16_epi32(load<__m256i>(from));
#elif defined(__AVX2__)
  return (VecU)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<VecHalf>(from), VecU);
#endif
}

template <DType kType>
BITSMITH_INLINE VecF load_as(const void* from) {
  if constexpr (kType == DType::kF32) return load(from);
  if constexpr (kType == DType::kBf16) return (VecF)(load_halves(from) << 16);
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const VecU bits = load_halves(from), magnitude = bits & 0x7FFF;
  const VecF normal = (VecF)(magnitude >= 0x7C00 ? magnitude << 13 | 0x7F800000 : (magnitude << 13) + (112 << 23));
  return (VecF)((VecU)(magnitude < 0x400 ? to_float((VecI)magnitude) * 0x1p-24F : normal) | (bits & 0x8000) << 16);
#endif
}

BITSMITH_INLINE VecF load_as(DType type, const void* from) {
  if (type == DType::kBf16) return load_as<DType::kBf16>(from);
  return type == DType::kF16 ? load_as<DType::kF16>(from) : load(from);
}

// Reads only `bytes` bytes. Kept out of line: it serves the ragged ends of hot loops.
__attribute__((noinline)) inline VecF load_short(DType type, const void* from, int64_t bytes) {
  VecF padded{};
  __builtin_memcpy(&padded, from, bytes);
  return load_as(type, &padded);
}

// These two handle `left` values, or a whole vector if there are more.
BITSMITH_INLINE VecF load_some(const float* from, int64_t left) {
  return left >= kLanes ? load(from) : load_first(from, left);
}

BITSMITH_INLINE void store_some(float* to, VecF value, int64_t left) {
  if (left >= kLanes) {
    store(to, value);
  } else {
    store_first(to, value, left);
  }
}

// Calls body(first, left) for each vector of `count` values. `left` is a constant in all but the last call.
template <class Body>
BITSMITH_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, int64_t{kLanes});
  if (first < count) body(first, count - first);
}

BITSMITH_INLINE VecI lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<VecI>(kNumbers);
}

// v0 v0 v1 v1 …
BITSMITH_INLINE VecF double_lanes(VecF v) {
#if defined(__AVX512F__)
  return __builtin_shufflevector(v, v, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
#elif defined(__AVX2__)
  return __builtin_shufflevector(v, v, 0, 0, 1, 1, 2, 2, 3, 3);
#else
  return __builtin_shufflevector(v, v, 0, 0, 1, 1);
#endif
}

// Some x86 processors multiply subnormal values a hundred times more slowly.
class FlushSubnormals {
#if defined(__AVX2__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

BITSMITH_INLINE VecF sigmoid(VecF x) { return 1.F / (1.F + exp(-x)); }
BITSMITH_INLINE float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }
BITSMITH_INLINE VecF silu(VecF x) { return x / (1.F + exp(-x)); }
BITSMITH_INLINE VecF gelu_tanh(VecF x) { return x / (1.F + exp(-x * (kGeluLinear + kGeluCubic * x * x))); }

BITSMITH_INLINE float sum_of_squares(const float* x, int64_t count) {
  VecF sum{};
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    const VecF value = load_some(x + i, left);
    sum = fma(value, value, sum);
  });
  return sum_lanes(sum);
}

BITSMITH_INLINE float largest_of(const float* x, int64_t count) {
  VecF largest = splat(-__builtin_inff());
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    largest = lane_numbers() < static_cast<int>(left) ? max(largest, load_some(x + i, left)) : largest;
  });
  return max_lane(largest);
}

// The scores whose bits are not set become −∞. Both ends are multiples of kLanes.
BITSMITH_INLINE void hide_masked(float* scores, const uint64_t* mask, int64_t first, int64_t end) {
  for (int64_t i = first; i < end; i += kLanes) {
    const VecU bits = VecU{} + static_cast<uint32_t>(mask[i / 64] >> i % 64);
    store(scores + i, (bits >> (VecU)lane_numbers() & 1) != 0 ? load(scores + i) : splat(-__builtin_inff()));
  }
}

BITSMITH_INLINE void copy_scaled(const float* x, float factor, int64_t count, float* y) {
  for_each_vector(count, [&](int64_t i, int64_t left)
                             BITSMITH_INLINE_LAMBDA { store_some(y + i, load_some(x + i, left) * factor, left); });
}

}  // namespace bitsmith::BITSMITH_ISA

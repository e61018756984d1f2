#pragma once

#include "backend/cpu/kernel_table.h"
#include "base/simd.h"

// Tiles must be unrolled completely to live in registers. Under a sanitizer that only takes minutes to compile.
#if defined(BITSMITH_SANITIZED)
#define BITSMITH_UNROLL
#else
#define BITSMITH_UNROLL _Pragma("GCC unroll 16")
#endif
#define BITSMITH_INLINE_LAMBDA __attribute__((always_inline))

namespace bitsmith::BITSMITH_ISA {

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr bool kManyRegisters = true;  // 32, not 16
#else
inline constexpr bool kManyRegisters = false;
#endif

BITSMITH_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<value>) for a value from 1 to kMost.
template <int kMost, class Body>
BITSMITH_INLINE void with_constant(int64_t value, const Body& body) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, body);
  }
  body(Constant<kMost>{});
}

// The size of the next tile, so that the last two share what is left and neither is very thin.
BITSMITH_INLINE int64_t next_tile(int64_t left, int64_t most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

// The entries of CpuKernels.
void decode(const KernelWeight& weight, int64_t row, int64_t first_col, int64_t count, float* out);
void quantize(const float* x, int64_t first_col, int64_t count, const Int8Layout& layout, uint8_t* row);
void float_prompt(const ProductBlock& block);
void float_decode(const ProductBlock& block);
void int8_prompt(const ProductBlock& block);
void int8_decode(const ProductBlock& block);
void gemm(const GemmBlock& block);
IntegerProducts integer_products();
void append_kv(const KvHead& cache, int64_t position, const float* key, const float* value);
void attend(const AttentionBlock& block);
void append_integer_kv(const KvHead& cache, int64_t position, const float* key, const float* value);
void attend_integers(const AttentionBlock& block);
void merge_segments(const AttentionBlock& block);
void delta_net(const DeltaBlock& block);
void scan(const ScanBlock& block);
void rms_norm(const float* x, const float* gain, float epsilon, int64_t count, float* y);
void glu(Nonlinearity f, float* gate, const float* up, float factor, int64_t count);
void sigmoid_gate(float* x, const float* gate, bool one_gate, int64_t count);
void add(const float* x, int64_t count, float* y);
void add_scaled(const float* x, float factor, int64_t count, float* y);
void add_product(const float* a, const float* b, int64_t count, float* y);
void multiply_row(const float* x, int64_t count, float* y);
void soft_cap(float* x, float cap, int64_t count);
void scale_row(float* x, float factor, int64_t count);
void rope(float* x, const float* turns, int64_t pairs);

}  // namespace bitsmith::BITSMITH_ISA

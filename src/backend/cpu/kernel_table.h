#pragma once

#include <cstdint>

#include "backend/constants.h"
#include "base/isa.h"
#include "format/dtype.h"

// What each instruction set implements. Kernels run on one thread and see only these plain types;
// the rest of this folder owns tiling and threads.
namespace bitsmith {

// In place of a number of bits, for MXFP4. Kernels see it as affine: 2 · value + 12 is a code from 0 to 24.
inline constexpr int kE2m1Codes = -4;

// A MatrixView flattened to pointers.
struct KernelWeight {
  int64_t rows = 0, cols = 0;
  DType type = DType::kF32;  // of the values; kU32 for affine codes
  const uint8_t* values = nullptr;
  int64_t row_bytes = 0;

  DType scale_type = DType::kF32;
  const uint8_t *scales = nullptr, *biases = nullptr;
  int64_t scale_row_bytes = 0;
  int64_t scale_bytes = 0;            // readable from `scales`, and from `biases`
  int bits = 0, group = 0;            // `group` is also the width of an FP8 block
  int block_rows = 1, first_row = 0;  // FP8
};

// Row t lies at base + index[t] · stride, or at base + t · stride with no index.
struct RowSet {
  uint8_t* base = nullptr;
  int64_t stride = 0;  // bytes
  const int32_t* index = nullptr;
};

// Always inlined, so that no copy built for one instruction set can reach the callers of another.
template <class T>
inline __attribute__((always_inline)) T* row_at(const RowSet& rows, int64_t t) {
  return reinterpret_cast<T*>(rows.base + (rows.index == nullptr ? t : rows.index[t]) * rows.stride);
}

// The order in which codes unpack fastest, which activations then take too. By nibbles, each 32 hold the even columns
// and then the odd ones. By pairs, neighbours trade places on the instruction sets that gain by it.
enum class CodeOrder : uint8_t { kAsStored, kByNibbles, kByPairs };
constexpr CodeOrder code_order(int bits) {
  return bits == 8                         ? CodeOrder::kAsStored
         : bits == 4 || bits == kE2m1Codes ? CodeOrder::kByNibbles
                                           : CodeOrder::kByPairs;
}

// A row of int8 activations, x ≈ d · z: all z, then each group's d, then each group's d · Σz, then a byte for
// each group that says if it has headroom (see dots.h). The two float arrays are padded with zeros to whole cache
// lines.
struct Int8Layout {
  int64_t cols = 0;
  int group = 0;
  CodeOrder order = CodeOrder::kAsStored;
  int64_t scales_offset = 0, sums_offset = 0, headroom_offset = 0, row_bytes = 0;
};

// y[t][i] = x[t] · weight[first + i] for i < count, or += the same.
struct ProductBlock {
  const KernelWeight* weight = nullptr;
  int64_t first = 0, count = 0;
  RowSet x, y;
  int64_t tokens = 0;
  bool accumulate = false;
  Int8Layout layout;  // of x, for the int8 kernels
  void* scratch = nullptr;
};

// c[rows, cols] = alpha · op(a) · op(b), or += the same. Strides count floats.
struct GemmBlock {
  const float *a, *b;
  float* c;
  int64_t a_stride, b_stride, c_stride;
  int64_t rows, cols, depth;
  bool transpose_a, transpose_b, accumulate;
  float alpha;
  int64_t diagonal;  // c[i][j] is needed only if j ≤ i + diagonal
  void* scratch;
};

// `count` rows or columns of an operand, over at most kLineDepth of the depth, to be rounded to integers. They take
// line_bytes each, in whole sets of kLineSet.
inline constexpr int64_t kLineDepth = 512, kLineSet = 16;
constexpr int64_t line_bytes(int bits) { return kLineDepth * bits / 8 + 8; }
struct LineBlock {
  const float* from;
  int64_t stride, count, depth;
  bool are_rows, is_left;
  void* to;
};

// As GemmBlock, of such lines.
struct LineProduct {
  const void *left, *right;
  RowSet c;
  int64_t rows, cols, depth;
  bool accumulate;
  float alpha;
  int64_t diagonal;
};

struct LineKernels {
  void (*round)(const LineBlock&);
  void (*multiply)(const LineProduct&);
  int bits;  // 0 if the instruction set gains nothing by them
};

struct IntegerProducts {
  LineKernels int16, int8;
  void (*int16_prompt)(const ProductBlock&);
};

// The most tokens of a prompt ProductBlock, and the most rows of a GemmBlock.
inline constexpr int64_t kMaxBlockRows = 288;
// A product's scratch, to which float decoding adds four floats for each column.
inline constexpr int64_t kProductScratchBytes = 512 * 1024;

// One head's part of each cache block. In floats it holds keys as [head_dim, 64 positions], then values as
// [64 positions, value_stride]. In integers it holds a square for each strip of the keys, with a column for each
// position, then one for each strip of the values, with a column for each channel, and then 64 float scales for each
// square. The last square of keys is only as deep as its channels, rounded up to kKvDepthStep.
inline constexpr int64_t kKvPositions = 64, kKvPanel = 16, kKvDepthStep = 8;

// A square is cut into panels of columns, which a product reads in order. Neighbours along the depth lie side by side.
inline __attribute__((always_inline)) constexpr int64_t place_in_square(int64_t row, int64_t column, int64_t depth) {
  return (column / kKvPanel * depth + row / 2 * 2) * kKvPanel + column % kKvPanel * 2 + row % 2;
}
inline __attribute__((always_inline)) constexpr int64_t key_depth(int64_t head_dim, int64_t strip) {
  const int64_t left = head_dim - strip * kKvStrip;
  return left >= kKvStrip ? kKvStrip : (left + kKvDepthStep - 1) / kKvDepthStep * kKvDepthStep;
}

struct KvHead {
  uint8_t* const* blocks;
  int64_t offset;  // of the head inside each block, in bytes
  int64_t head_dim, value_dim, value_stride;
  int bits;
  int64_t values_offset, scales_offset;  // from `offset`
};

// An integer cache is attended to in segments of this many positions, whose results are merged in order. Threads can
// therefore share the keys of one row without changing its result.
inline constexpr int64_t kKvSegment = 4 * kKvPositions;
// One row's result over some segments is value_stride weighted sums, and in this many floats more, the largest score
// and the sum of the shares.
inline constexpr int64_t kPartialTail = 16;

// `positions` consecutive query rows, of `heads` adjacent heads each, over one head of the cache.
struct AttentionBlock {
  KvHead cache;
  const float* q;
  float* out;
  int64_t q_stride, out_stride;
  int64_t first_position, positions, heads;  // positions count from the first of cache.blocks
  int64_t window;                            // 0 for none
  float scale;
  const float* sinks;  // of these heads, or null
  // For each of positions · heads rows: score_stride floats, and twice head_dim rounded up to 64.
  int64_t score_stride;
  float* scratch;
  // For an integer cache. With `partials`, [segment, row], the results go there and not to `out`.
  int64_t first_segment = 0, end_segment = 0;
  float* partials = nullptr;
  const uint64_t* mask = nullptr;  // from the first of the rows; see AttentionShape
  int64_t mask_stride = 0;
};

// One key head of a DeltaNet with its value heads, over `length` rows of one sequence.
struct DeltaBlock {
  int64_t key_dim, value_dim, value_heads, conv_width, channels, length;
  int64_t drafts;  // at most kDeltaRun
  int64_t q_channel, k_channel, v_channel;
  float norm_epsilon;
  const float *conv, *norm_gain;
  float* conv_tail;
  const float* qkv;
  int64_t qkv_stride;
  // These start at the first of the value heads.
  const float *a_log, *dt_bias, *a, *b, *z;
  int64_t a_stride, b_stride, z_stride;
  float *state, *out;
  int64_t out_stride;
  float* scratch;  // kDeltaRun rows of 2 · key_dim + (value_heads + 1) · value_dim + 2 floats, and a strip
  bool sigmoid_gate;
};
inline constexpr int64_t kDeltaRun = 64, kWidestStrip = 32;

// One head of a state space, over `length` rows of one sequence.
struct ScanBlock {
  int64_t head_dim, state_dim, length, drafts;
  float a_log, dt_bias, skip, least_step, most_step;
  const float *x, *b, *c, *dt;
  int64_t stride, dt_stride;  // the first is of x, b and c
  float *state, *out;
  int64_t out_stride;
  float* scratch;  // kWidestStrip · state_dim floats, and two for each row
};

struct CpuKernels {
  // Columns first_col… of one row. For affine weights both numbers are multiples of 32.
  void (*decode)(const KernelWeight& weight, int64_t row, int64_t first_col, int64_t count, float* out);
  // x holds columns first_col… of the row.
  void (*quantize)(const float* x, int64_t first_col, int64_t count, const Int8Layout& layout, uint8_t* row);

  void (*float_prompt)(const ProductBlock&);
  void (*float_decode)(const ProductBlock&);
  void (*int8_prompt)(const ProductBlock&);
  void (*int8_decode)(const ProductBlock&);
  void (*gemm)(const GemmBlock&);
  IntegerProducts (*integer_products)();
  // Null unless the processor has products in bf16.
  void (*bf16_prompt)(const ProductBlock&);
  void (*bf16_gemm)(const GemmBlock&);

  void (*append_kv)(const KvHead& cache, int64_t position, const float* key, const float* value);
  void (*attend)(const AttentionBlock&);
  void (*append_integer_kv)(const KvHead& cache, int64_t position, const float* key, const float* value);
  void (*attend_integers)(const AttentionBlock&);
  // From `partials` to `out`.
  void (*merge_segments)(const AttentionBlock&);
  void (*delta_net)(const DeltaBlock&);
  void (*scan)(const ScanBlock&);

  void (*rms_norm)(const float* x, const float* gain, float epsilon, int64_t count, float* y);
  // gate = f(gate) · up · factor; a null `up` counts as 1
  void (*glu)(Nonlinearity f, float* gate, const float* up, float factor, int64_t count);
  void (*sigmoid_gate)(float* x, const float* gate, bool one_gate, int64_t count);
  void (*add)(const float* x, int64_t count, float* y);
  void (*add_scaled)(const float* x, float factor, int64_t count, float* y);
  void (*add_product)(const float* a, const float* b, int64_t count, float* y);
  void (*multiply)(const float* x, int64_t count, float* y);
  void (*soft_cap)(float* x, float cap, int64_t count);
  void (*scale)(float* x, float factor, int64_t count);
  void (*rope)(float* x, const float* turns, int64_t pairs);
};

BITSMITH_DECLARE_KERNELS(CpuKernels, cpu_kernels)

namespace avx512_vnni {
void int8_prompt(const ProductBlock& block);
void int8_decode(const ProductBlock& block);
void attend_integers(const AttentionBlock& block);
IntegerProducts integer_products();
}  // namespace avx512_vnni

namespace neon_i8mm {
void int8_prompt(const ProductBlock& block);
}  // namespace neon_i8mm

namespace avx512_bf16 {
void bf16_prompt(const ProductBlock& block);
void bf16_gemm(const GemmBlock& block);
}  // namespace avx512_bf16

namespace avx512_amx {
void bf16_prompt(const ProductBlock& block);
void bf16_gemm(const GemmBlock& block);
}  // namespace avx512_amx

namespace avx512 {
void decode(const KernelWeight& weight, int64_t row, int64_t first_col, int64_t count, float* out);
}  // namespace avx512

}  // namespace bitsmith

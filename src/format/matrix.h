#pragma once

#include <cstdint>
#include <variant>

#include "base/rows.h"
#include "base/types.h"
#include "format/dtype.h"

namespace bitsmith {

// MLX's affine format: weight = scale · code + bias, for each `group` consecutive inputs of a row.
struct AffineSpec {
  int bits = 4;    // 2, 3, 4, 5, 6 or 8
  int group = 64;  // 32, 64 or 128
  bool operator==(const AffineSpec&) const = default;
};

// Row-major F32, F16 or BF16 values.
struct Dense {
  DType type = DType::kF32;
  Bytes values;
};

// E4M3 codes times one scale for each block. `first_row` is the place of row 0 inside its block.
struct Fp8Block {
  int block_rows = 0, block_cols = 0, first_row = 0;
  Bytes codes;
  Dense scales;  // [ceil((first_row + rows) / block_rows), ceil(cols / block_cols)]
};

// Each row of codes is a little-endian bit stream.
struct Affine {
  AffineSpec spec;
  Bytes codes;
  Dense scales, biases;  // [rows, cols / group], of one type
};

struct FloatMode;
struct GgufType;

// MLX's mxfp4, nvfp4 or mxfp8. The codes lie as affine ones do.
struct SmallFloats {
  const FloatMode* mode = nullptr;
  Bytes codes, scales;
  float multiplier = 1;
  int row_step = 1;  // 2: every other row belongs to another matrix
};

// Small whole numbers, one for each output and each input or group, as little-endian bit streams in 32-bit words.
struct PackedTable {
  Bytes words;
  bool along_outputs = false;  // a stream runs over the outputs of one input or group, and not the other way round
  bool awq_order = false;      // a word holds the numbers 0 2 4 6 1 3 5 7
  int32_t word_stride = 1, stream_stride = 0;  // in words: from one to the next in a stream, and between streams
};

// GPTQ, AWQ and compressed-tensors: weight = scale · (code − zero). A slice keeps the whole tables.
struct PackedInts {
  int8_t bits = 4;
  bool signed_codes = false;
  bool zeros_less_one = false;  // as GPTQ's first format stores them
  int32_t group = 0, first_row = 0, stored_rows = 0;
  int32_t scale_row_stride = 0, scale_group_stride = 0;
  PackedTable codes, zeros;  // without zeros, each is the middle code
  Bytes plain_zeros;         // in their place: int8, counted from the middle code and laid out as the scales are
  Dense scales;
  Bytes group_of_column;  // int32, where the columns were rounded in another order
};

// Row r is column first + r · step of a matrix that is stored the other way round, `stored_cols` wide.
struct Transposed {
  std::variant<Dense, Fp8Block, Affine, PackedInts> stored;
  int64_t stored_cols = 0, first = 0, step = 1;
};

// Rows of a GGUF tensor. An order gives the stored place of each row or column, where llama.cpp has moved them.
struct GgufBlocks {
  const GgufType* type = nullptr;
  Bytes data;
  int64_t stored_cols = 0;
  std::span<const int32_t> row_order = {}, column_order = {};
};

// One [out, in] matrix as it lies in a file. It owns nothing and may be unaligned.
// A stack of experts is a vector of these, so fused and per-expert files look alike.
struct MatrixView {
  int64_t rows = 0, cols = 0;
  std::variant<Dense, Fp8Block, Affine, SmallFloats, GgufBlocks, PackedInts, Transposed> data;

  MatrixView slice_rows(int64_t first, int64_t count) const;
  int64_t bytes() const;
  // Columns first, first + step and so on as rows. The matrix must be dense, FP8, affine or packed integers.
  MatrixView transposed(int64_t first, int64_t step) const;
  bool is_mxfp4() const;
  // The forms that no build runs on. Kernels see them after decode_rows.
  bool is_foreign() const;
};

// Views contiguous floats as a weight.
MatrixView dense_view(ConstRows values);

// Takes a matrix of a mapped file out of the resident set; it stays readable. Never pass one that lies in memory.
void release_mapped(const MatrixView& matrix);
void prefault_mapped(const MatrixView& matrix);

// The plain definition of every format: rows first_row… as float32, with no rounding to a 16-bit type.
// Backend::decode gives the same values faster.
void decode_rows(const MatrixView& matrix, int64_t first_row, Rows out);

}  // namespace bitsmith

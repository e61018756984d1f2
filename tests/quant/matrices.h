#pragma once

#include <random>
#include <vector>

#include "format/affine.h"

namespace bitsmith::testing {

inline float stored_as(DType type, float value) {
  uint8_t bytes[sizeof(float)];
  encode_floats(type, {&value, 1}, bytes);
  decode_floats(type, bytes, {&value, 1});
  return value;
}

inline RowBuffer gaussian(int64_t rows, int64_t cols, unsigned seed, DType type = DType::kF32) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, 0.02F);
  RowBuffer values(rows, cols);
  for (int64_t row = 0; row < rows; ++row) {
    for (float& value : values.view().row(row)) value = stored_as(type, normal(random));
  }
  return values;
}

inline RowBuffer decoded(const AffineMatrix& matrix) {
  RowBuffer values(matrix.rows, matrix.cols);
  decode_rows(matrix.view(), 0, values);
  return values;
}

inline bool same_bytes(const AffineMatrix& a, const AffineMatrix& b) {
  return a.codes == b.codes && a.scales == b.scales && a.biases == b.biases;
}

}  // namespace bitsmith::testing

#include "base/rows.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "base/error.h"

namespace bitsmith {

void copy_rows(ConstRows from, Rows to) {
  BITSMITH_CHECK(from.rows == to.rows && from.cols == to.cols);
  for (int64_t r = 0; r < from.rows; ++r) std::copy_n(from[r], from.cols, to[r]);
}

void fill_rows(Rows rows, float value) {
  if (rows.cols == 0) return;
  for (int64_t r = 0; r < rows.rows; ++r) {
    if (value == 0) {
      std::memset(rows[r], 0, rows.cols * sizeof(float));
    } else {
      std::fill_n(rows[r], rows.cols, value);
    }
  }
}

RowBuffer identity_matrix(int64_t size) {
  RowBuffer matrix(size, size);
  for (int64_t i = 0; i < size; ++i) matrix[i][i] = 1;
  return matrix;
}

void scale_columns(Rows rows, std::span<const float> factors) {
  for (int64_t row = 0; row < rows.rows; ++row)
    std::ranges::transform(rows.row(row), factors, rows[row], std::multiplies());
}

}  // namespace bitsmith

#pragma once

#include <cstdint>
#include <span>
#include <type_traits>

#include "base/aligned_buffer.h"

namespace bitsmith {

// A borrowed row-major float matrix. Rows lie `stride` values apart.
template <class T>
struct RowsOf {
  T* data = nullptr;
  int64_t rows = 0, cols = 0, stride = 0;

  RowsOf() = default;
  RowsOf(T* first, int64_t row_count, int64_t col_count) : RowsOf(first, row_count, col_count, col_count) {}
  RowsOf(T* first, int64_t row_count, int64_t col_count, int64_t row_stride)
      : data(first), rows(row_count), cols(col_count), stride(row_stride) {}
  template <class U>
    requires std::is_same_v<T, const U>
  RowsOf(const RowsOf<U>& other) : RowsOf(other.data, other.rows, other.cols, other.stride) {}

  T* operator[](int64_t index) const { return data + index * stride; }
  std::span<T> row(int64_t index) const { return {(*this)[index], static_cast<size_t>(cols)}; }
  RowsOf slice_rows(int64_t first, int64_t count) const { return {(*this)[first], count, cols, stride}; }
  RowsOf slice_cols(int64_t first, int64_t count) const { return {data + first, rows, count, stride}; }
};

using Rows = RowsOf<float>;
using ConstRows = RowsOf<const float>;

void copy_rows(ConstRows from, Rows to);
void fill_rows(Rows rows, float value);

// Owns a contiguous float matrix.
class RowBuffer {
 public:
  RowBuffer() = default;
  RowBuffer(int64_t rows, int64_t cols) { fill_rows(resize(rows, cols), 0); }
  explicit RowBuffer(ConstRows from) { copy_rows(from, resize(from.rows, from.cols)); }

  // Keeps its memory when it shrinks. The values are unspecified afterwards, unless only rows are taken off the end.
  Rows resize(int64_t rows, int64_t cols) {
    rows_ = rows;
    cols_ = cols;
    storage_.reserve<float>(rows * cols);
    return view();
  }

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  Rows view() { return {storage_.as<float>(), rows_, cols_}; }
  ConstRows view() const { return {storage_.as<float>(), rows_, cols_}; }
  operator Rows() { return view(); }
  operator ConstRows() const { return view(); }
  float* operator[](int64_t index) { return view()[index]; }
  const float* operator[](int64_t index) const { return view()[index]; }

 private:
  AlignedBuffer storage_;
  int64_t rows_ = 0, cols_ = 0;
};

RowBuffer identity_matrix(int64_t size);
void scale_columns(Rows rows, std::span<const float> factors);

}  // namespace bitsmith

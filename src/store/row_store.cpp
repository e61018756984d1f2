#include "store/row_store.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace bitsmith {

constexpr int64_t kRowsPerCopy = 256;

RowStore::RowStore(int64_t rows, int64_t cols, int64_t max_memory, fs::path spill_folder)
    : rows_(rows), cols_(cols), max_memory_(max_memory), spill_folder_(std::move(spill_folder)) {
  if (rows * row_bytes() <= max_memory) {
    memory_.resize(rows, cols);
    return;
  }
  file_ = std::make_unique<File>(
      create_nameless_file(spill_folder_.empty() ? fs::temp_directory_path() : spill_folder_, "rows"));
  file_->resize(rows * row_bytes());
}

RowStore::RowStore(const RowStore& other) : RowStore(other.rows_, other.cols_, other.max_memory_, other.spill_folder_) {
  RowBuffer buffer;
  for (int64_t first = 0; first < rows_; first += kRowsPerCopy) {
    write(first, other.read(first, std::min(kRowsPerCopy, rows_ - first), buffer));
  }
}

Rows RowStore::open(int64_t first, int64_t count, RowBuffer& buffer) {
  if (!file_) return memory_.view().slice_rows(first, count);
  read(first, count, buffer);
  return buffer.view();
}

ConstRows RowStore::read(int64_t first, int64_t count, RowBuffer& buffer) const {
  BITSMITH_CHECK(first >= 0 && first + count <= rows_);
  if (!file_) return memory_.view().slice_rows(first, count);
  const Rows values = buffer.resize(count, cols_);
  file_->read_at(first * row_bytes(), values.data, count * row_bytes());
  return values;
}

void RowStore::write(int64_t first, ConstRows values) {
  BITSMITH_CHECK(first >= 0 && first + values.rows <= rows_ && values.cols == cols_ && values.stride == cols_);
  if (file_) {
    file_->write_at(first * row_bytes(), values.data, values.rows * row_bytes());
  } else if (values.data != memory_[first]) {
    copy_rows(values, memory_.view().slice_rows(first, values.rows));
  }
}

void RowStore::carry(int64_t first, int64_t count, Parcel& parcel) {
  RowBuffer buffer;
  const Rows values = open(first, count, buffer);
  parcel.rows(values);
  if (parcel.arriving()) write(first, values);
}

void RowStore::export_bytes(FunctionRef<void(const void*, int64_t)> take) const {
  RowBuffer buffer;
  for (int64_t first = 0; first < rows_ && cols_ > 0; first += kRowsPerCopy) {
    const ConstRows part = read(first, std::min(kRowsPerCopy, rows_ - first), buffer);
    take(part.data, part.rows * row_bytes());
  }
}

void RowStore::import_bytes(FunctionRef<void(void*, int64_t)> fill) {
  RowBuffer buffer;
  for (int64_t first = 0; first < rows_ && cols_ > 0; first += kRowsPerCopy) {
    const Rows part = buffer.resize(std::min(kRowsPerCopy, rows_ - first), cols_);
    fill(part.data, part.rows * row_bytes());
    write(first, part);
  }
}

}  // namespace bitsmith

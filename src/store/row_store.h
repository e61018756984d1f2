#pragma once

#include <cstdint>
#include <memory>

#include "base/file.h"
#include "base/function_ref.h"
#include "base/rows.h"
#include "base/team.h"

namespace bitsmith {

// A float matrix that lies in memory or, past a limit, in a scratch file that has no name and so is never left behind.
class RowStore {
 public:
  // An empty `spill_folder` means the system's temporary folder. The values are unspecified until written.
  RowStore(int64_t rows, int64_t cols, int64_t max_memory, fs::path spill_folder = {});
  RowStore(const RowStore& other);
  RowStore(RowStore&&) noexcept = default;
  RowStore& operator=(const RowStore& other) { return *this = RowStore(other); }
  RowStore& operator=(RowStore&&) noexcept = default;
  ~RowStore() = default;

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  bool spilled() const { return file_ != nullptr; }

  // Rows first… in place, or read into `buffer` if they are on disk. Changes last only after write().
  Rows open(int64_t first, int64_t count, RowBuffer& buffer);
  ConstRows read(int64_t first, int64_t count, RowBuffer& buffer) const;
  // Costs nothing for rows that open() gave in place.
  void write(int64_t first, ConstRows values);

  // Takes rows first… from one rank to the others.
  void carry(int64_t first, int64_t count, Parcel& parcel);

  // All the rows in order, a piece at a time.
  void export_bytes(FunctionRef<void(const void*, int64_t)> take) const;
  void import_bytes(FunctionRef<void(void*, int64_t)> fill);

 private:
  int64_t row_bytes() const { return cols_ * static_cast<int64_t>(sizeof(float)); }

  int64_t rows_, cols_, max_memory_;
  fs::path spill_folder_;
  RowBuffer memory_;
  std::unique_ptr<File> file_;
};

}  // namespace bitsmith

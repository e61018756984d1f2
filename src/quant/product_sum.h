#pragma once

#include <array>

#include "backend/backend.h"

namespace bitsmith {

// Σ aᵀ b over many batches of rows. Each rank sums a band of its rows over all of the batches, on its device if it has
// one, so the sum is whole only after `finish`.
class ProductSum {
 public:
  ProductSum(int64_t rows, int64_t cols, bool lower_only = false) : sum_(rows, cols), lower_only_(lower_only) {}

  int64_t rows() const { return sum_.rows(); }
  int64_t cols() const { return sum_.cols(); }

  void add(ConstRows a, ConstRows b, Backend& backend);
  void finish(Backend& backend);
  ConstRows values() const;
  Rows values();

 private:
  // A rank's rows. In a triangle, those before the diagonal are one part and the rest is the other.
  struct Part {
    int64_t top, rows, left, cols;
  };
  std::array<Part, 2> parts_of(int rank, int ranks) const;
  Rows view_of(const Part& part) {
    return sum_.view().slice_rows(part.top, part.rows).slice_cols(part.left, part.cols);
  }

  RowBuffer sum_;
  bool lower_only_, unfinished_ = false;
  std::unique_ptr<DeviceSum> pending_[2];
};

}  // namespace bitsmith

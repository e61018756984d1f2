#include "calibrate/split_inputs.h"

#include <algorithm>

namespace bitsmith {

SplitInputs::SplitInputs(int64_t inputs, int64_t rows)
    : fitted_(inputs),
      fitted_rows_(rows * 3 / 4),
      stride_(std::max<int64_t>(ceil_div(rows - fitted_rows_, kHeldOutRows), 1)),
      held_out_(inputs, ceil_div(rows - fitted_rows_, stride_)) {}

void SplitInputs::add(ConstRows x, std::span<const float> weights, Backend& backend) {
  const int64_t early = std::clamp<int64_t>(fitted_rows_ - added_, 0, x.rows);
  if (early > 0) fitted_.add(x.slice_rows(0, early), weights.first(early), backend);
  if (added_ + early == fitted_rows_) fitted_.finish(backend);
  std::vector<int32_t> kept;
  for (int64_t row = early; row < x.rows && held_ + std::ssize(kept) < held_out_.cols(); ++row) {
    if ((added_ + row - fitted_rows_) % stride_ == 0) kept.push_back(static_cast<int32_t>(row));
  }
  backend.pool().for_each_row(x.cols, 4 * std::ssize(kept), [&](int64_t input) {
    std::ranges::transform(kept, held_out_[input] + held_, [&](int32_t row) { return x[row][input]; });
  });
  held_ += std::ssize(kept);
  added_ += x.rows;
}

}  // namespace bitsmith

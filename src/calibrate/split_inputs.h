#pragma once

#include "quant/hessian.h"

namespace bitsmith {

// A matrix's inputs, split so that a rounding can be set up on the first three quarters and scored on the last.
class SplitInputs {
 public:
  // `rows` is how many will be added in all.
  SplitInputs(int64_t inputs, int64_t rows);

  // As Hessian::add, in the order of the text.
  void add(ConstRows x, std::span<const float> weights, Backend& backend);

  const Hessian& fitted() const { return fitted_; }
  // [inputs, rows]: weighted rows of the last quarter.
  ConstRows held_out() const { return held_out_; }

  // The most rows of the last quarter that are kept.
  static constexpr int64_t kHeldOutRows = 1024;

 private:
  Hessian fitted_;
  int64_t fitted_rows_, stride_, added_ = 0, held_ = 0;
  RowBuffer held_out_;
};

}  // namespace bitsmith

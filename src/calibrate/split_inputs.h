#pragma once

#include "quant/hessian.h"

namespace bitsmith {

// A matrix's inputs, split so that a rounding can be set up on the first half and scored on the second.
class SplitInputs {
 public:
  // `rows` is how many will be added in all.
  SplitInputs(int64_t inputs, int64_t rows);

  // As Hessian::add, in the order of the text.
  void add(ConstRows x, std::span<const float> weights, Backend& backend);

  const Hessian& first_half() const { return first_half_; }
  // [inputs, rows]: weighted rows of the second half.
  ConstRows held_out() const { return held_out_; }

  // The most rows of the second half that are kept.
  static constexpr int64_t kHeldOutRows = 1024;

 private:
  Hessian first_half_;
  int64_t half_, stride_, added_ = 0, held_ = 0;
  RowBuffer held_out_;
};

}  // namespace bitsmith

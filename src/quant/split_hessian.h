#pragma once

#include "quant/hessian.h"

namespace bitsmith {

// A Hessian that also finds how hard it should be shrunk, by cross-validation: GPTQ is set up on the first half of the
// rows, and its error is scored on the second.
class SplitHessian {
 public:
  // `rows` is how many will be added in all. With 0, nothing is kept for best_shrinkage.
  SplitHessian(int64_t inputs, int64_t rows);

  // As Hessian::add, in the order of the text.
  void add(ConstRows x, std::span<const float> weights, Backend& backend);

  const Hessian& whole() const { return whole_; }
  const Hessian& first_half() const { return first_half_; }
  // [inputs, rows]: weighted rows of the second half.
  ConstRows held_out() const { return held_out_; }
  // For whole().estimate with the prior's whole. Only the prior's first half is used here, since its second holds the
  // rows that are scored. The inputs must be a multiple of 32.
  double best_shrinkage(const SplitHessian* prior, Backend& backend) const;

  // The most rows of the second half that are scored.
  static constexpr int64_t kHeldOutRows = 1024;

 private:
  Hessian whole_, first_half_{0};
  int64_t half_, stride_, added_ = 0, held_ = 0;
  RowBuffer held_out_;
};

}  // namespace bitsmith

#pragma once

#include <vector>

#include "quant/gptq.h"

// Two-sided error feedback. The rows of an attention head are not used one by one: a query meets only keys, which lie
// mostly in a few directions. So the rows that are still to be rounded can make up for the errors of the others.
namespace bitsmith {

// Consecutive rows whose errors E cost tr(G · E H Eᵀ), with H the Hessian of the inputs.
class HeadFeedback {
 public:
  // `metric` is G, whole. One that is zero or not finite couples no rows.
  HeadFeedback(int64_t first_row, ConstRows metric, Backend& backend);

  int64_t first_row() const { return first_row_; }
  int64_t size() const { return factor_.inputs(); }
  const HessianFactor& factor() const { return factor_; }

 private:
  int64_t first_row_;
  HessianFactor factor_;
};

// The expected cost with feedback between rows, over that without, for a matrix of `rows` rows.
double head_feedback_gain(std::span<const HeadFeedback> heads, int64_t rows);

// GPTQ of `band`, which is the rows of `out` from first_row on, and is overwritten. The heads are of one size and in
// order. Rows outside them, and those of a head that the band cuts, are rounded each by itself.
void gptq_by_head(Rows band, int64_t first_row, std::span<const HeadFeedback> heads, const ErrorFeedback& feedback,
                  AffineMatrix& out, Backend& backend);

}  // namespace bitsmith

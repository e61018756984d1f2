#pragma once

#include <algorithm>

#include "quant/hessian_factor.h"
#include "quant/product_sum.h"

namespace bitsmith {

// Earlier quantization has moved a matrix's inputs, so its outputs differ from the teacher's even before it is rounded.
// This finds the change of weights that takes back the part of that error which the inputs predict.
class OutputDrift {
 public:
  OutputDrift(int64_t inputs, int64_t outputs)
      : sum_(inputs, outputs), first_half_(inputs, std::min(outputs, kFoldedOutputs)) {}

  // `errors` are the wanted outputs less the present ones. Both are weighted as for the Hessian. Rows of `errors`
  // that are far longer than the others are shortened in place.
  // The first `first_half` rows count toward one half of the text, and the rest toward the other.
  void add(ConstRows x, Rows errors, int64_t first_half, Backend& backend);

  // Adds the least-squares change to `weights`, shrunk by how far the two halves disagree on it.
  // Returns the share that was applied.
  double correct(Rows weights, const HessianFactor& factor, Backend& backend);

 private:
  // The halves are compared with their outputs added up into this many, which keeps inner products on average.
  static constexpr int64_t kFoldedOutputs = 256;

  ProductSum sum_, first_half_;  // Σ x errorᵀ; the second is folded
};

}  // namespace bitsmith

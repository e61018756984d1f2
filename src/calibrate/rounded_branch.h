#pragma once

#include <deque>
#include <vector>

#include "model/weights.h"
#include "quant/quantizer.h"

namespace bitsmith {

// Each matrix by itself, without statistics, and shared out among the ranks. They must lie in mapped files if `release`
// is set.
std::vector<Quantized> quantize_stack(std::span<const MatrixView> matrices, AffineSpec spec, DType scale_type,
                                      Method method, Backend& backend, bool release = false);
std::vector<MatrixView> views_of(std::span<const Quantized> matrices);

// A layer with one branch's matrices in 8 bits, for the int8 kernels. Beside a build of 4 bits that is nearly exact.
class RoundedBranch {
 public:
  static constexpr AffineSpec kSpec{8, 64};
  static bool rounds(const TensorInfo& tensor);

  // For other activations, nothing is rounded. With `only`, that slot alone is.
  RoundedBranch(const Weights& layer, int branch, Activations activations, Backend& backend, Slot only = kNoSlot);

  const Weights& weights() const { return weights_; }

 private:
  Weights weights_;
  std::deque<std::vector<Quantized>> rounded_;
};

// What quantizing a streamed table does to its rows.
RowRounding row_rounding(AffineSpec spec, DType scale_type, Method method);

}  // namespace bitsmith

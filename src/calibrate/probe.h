#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "format/affine.h"
#include "model/layer_sweep.h"

namespace bitsmith {

using SpecsByRole = std::array<std::optional<AffineSpec>, kRoleCount>;
using MatricesByRole = std::array<std::vector<AffineMatrix>, kRoleCount>;

// Gives the planner tensors with the errors that calibration leaves. Each is fitted to the unquantized model's inputs
// and to its own outputs, so any one of them can be swapped in alone. Judge them on other text than they were fitted
// on.
class CalibratedProbe {
 public:
  CalibratedProbe(const ModelFiles& source, std::span<const Sequence> text, Backend& backend, SweepOptions options = {},
                  bool experts_in_parallel = true);
  ~CalibratedProbe();
  CalibratedProbe(const CalibratedProbe&) = delete;
  CalibratedProbe& operator=(const CalibratedProbe&) = delete;

  // Quantizes each role that has a spec. Pass every layer in order, then the weights outside the layers.
  // A tied embedding comes back under kEmbedding, and is the head as well.
  MatricesByRole next(const Weights& weights, const SpecsByRole& specs, DType scale_type);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith

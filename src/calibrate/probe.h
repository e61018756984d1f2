#pragma once

#include <optional>
#include <vector>

#include "calibrate/layer_job.h"

namespace bitsmith {

using SpecsBySlot = std::vector<std::optional<AffineSpec>>;
using MatricesBySlot = std::vector<std::vector<AffineMatrix>>;

// Gives the planner tensors with the errors that calibration leaves. Each is fitted to the unquantized model's inputs
// and to its own outputs, so any one of them can be swapped in alone. Judge them on other text than they were fitted
// on.
class CalibratedProbe {
 public:
  // It holds two sweeps with these options.
  CalibratedProbe(const ModelFiles& source, std::span<const Sequence> text, Backend& backend,
                  const SweepOptions& options, bool experts_in_parallel);

  // Quantizes each tensor that has a spec. Pass every layer in order, then the weights outside the layers.
  // A tied embedding comes back in its own slot, and is the head as well.
  MatricesBySlot next(const Weights& weights, const SpecsBySlot& specs, DType scale_type);

 private:
  Backend& backend_;
  Streams streams_;
  bool experts_in_parallel_;
};

}  // namespace bitsmith

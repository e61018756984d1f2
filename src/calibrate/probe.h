#pragma once

#include <vector>

#include "calibrate/layer_job.h"

namespace bitsmith {

// Tells the planner, at a small part of calibration's cost, what calibration will do for each tensor. It follows the
// unquantized model on some text, and quantizes a sample of the rows, and of the experts.
class CalibrationProbe {
 public:
  // It holds two sweeps with these options.
  CalibrationProbe(const ModelFiles& source, std::span<const Sequence> text, Backend& backend,
                   const SweepOptions& options);

  // By slot: the squared output error of GPTQ over that of the plain search, on other tokens than GPTQ saw. It is 1
  // where there is nothing to go by. Pass every layer in order, then the weights outside the layers.
  std::vector<double> next(const Weights& weights, const LayerSettings& settings);

  // The state between two layers.
  LayerSweep& sweep() { return sweep_; }

 private:
  Backend& backend_;
  LayerSweep sweep_;
};

}  // namespace bitsmith

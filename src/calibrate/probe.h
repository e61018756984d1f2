#pragma once

#include <vector>

#include "calibrate/layer_job.h"

namespace bitsmith {

// The squared error of one way to store a tensor, over that of another.
struct SpecError {
  AffineSpec spec;
  double ratio = 0;
};

// Those of MLX's widths and groups that fit rows of `cols` values.
std::vector<AffineSpec> specs_that_fit(int64_t cols);

// Tells the planner, at a small part of calibration's cost, what calibration will do for each tensor. It follows the
// unquantized model on some text, and quantizes a sample of the rows, and of the experts, in every form. Errors are
// those of the outputs, on other tokens than GPTQ saw, and over that of the plain search in the target's form.
class CalibrationProbe {
 public:
  // It holds two sweeps with these options.
  CalibrationProbe(const ModelFiles& source, std::span<const Sequence> text, Backend& backend,
                   const SweepOptions& options);

  // By slot; empty where there is nothing to go by. Pass every layer in order, then the weights outside the layers.
  std::vector<std::vector<SpecError>> next(const Weights& weights, const LayerSettings& settings);

  // The state between two layers.
  LayerSweep& sweep() { return sweep_; }

 private:
  Backend& backend_;
  LayerSweep sweep_;
};

}  // namespace bitsmith

#pragma once

#include "calibrate/probe.h"
#include "recipe/blueprint.h"

namespace bitsmith {

// Probes are quantized by the plain search. This is how much less calibration would leave of each one's error.
struct CalibrationGains {
  explicit CalibrationGains(size_t trials) : gains(trials, 1.0), ratios(trials) {}

  // Pass every layer in order, then the weights outside the layers.
  void measure(CalibrationProbe& probe, const Weights& weights, std::span<const TensorChoice> trials);

  std::vector<double> gains;                // for each trial: calibration's error over the search's
  std::vector<std::vector<double>> ratios;  // the error of each of specs_that_fit over the trial's; empty if unknown
};

}  // namespace bitsmith

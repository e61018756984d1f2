#pragma once

#include "calibrate/probe.h"
#include "recipe/blueprint.h"

namespace bitsmith {

// Probes are quantized by the plain search. This is how much less calibration would leave of each one's error.
struct CalibrationGains {
  CalibrationGains(std::span<const TensorChoice> trials, std::span<const int> probe_of);

  // Pass every layer in order, then the weights outside the layers.
  void measure(CalibrationProbe& probe, const Weights& weights, std::span<const TensorChoice> trials);

  // For each trial, the one that is measured for it: neighbouring layers of a role gain much the same.
  std::vector<size_t> stand_ins;
  std::vector<double> gains;                // for each trial: calibration's error over the search's
  std::vector<std::vector<double>> ratios;  // the error of each of specs_that_fit over the trial's; empty if unknown
};

}  // namespace bitsmith

#pragma once

#include <span>

#include "model/layer_sweep.h"
#include "recipe/blueprint.h"

namespace bitsmith {

// Reading one weight, in the multiply-adds that take as long.
inline constexpr double kWeightReadCost = 30;

// The longest sequence that a probe scores. Many short texts say more about a model than a few long ones.
inline constexpr int64_t kProbeWindow = 128;

// How measuring keeps within its memory. None of it changes the result.
struct ProbeBudget {
  int64_t memory_bytes = 0;
  int64_t disk_bytes = 0;    // for spilled rows, and the state to resume from
  double multiply_adds = 0;  // as in CalibrationEstimate
  SweepOptions probe{.activations = Activations::kBf16}, fitting = probe;  // of each sweep
};

struct ProbeLoad {
  int probes = 0;
  int64_t scored_tokens = 0, fitted_tokens = 0;
  int64_t max_memory = 0;  // 0: no limit
  int threads = 1;
};

// How many of the calibration's tokens show what calibrating gains.
int64_t fitted_tokens(const ModelConfig& config, int64_t calibration_tokens);

// Reads headers only. It is an error if load.max_memory is too little.
ProbeBudget budget_probes(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeLoad& load);

}  // namespace bitsmith

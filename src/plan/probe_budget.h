#pragma once

#include <span>

#include "model/layer_sweep.h"
#include "model/memory_model.h"
#include "recipe/blueprint.h"

namespace bitsmith {

// How measuring keeps within its memory. None of it changes the result.
struct ProbeBudget {
  Footprint footprint;  // the disk is for spilled rows, and the state to resume from
  SweepOptions probe{.activations = Activations::kBf16}, fitting{.activations = Activations::kInt8};  // of each sweep
};

struct ProbeLoad {
  int probes = 0;
  int64_t scored_tokens = 0, fitted_tokens = 0;
  int64_t max_memory = 0;
  int threads = 1;
};

// How many of the calibration's tokens show what calibrating gains.
int64_t fitted_tokens(const ModelConfig& config, int64_t calibration_tokens);

// Reads headers only.
ProbeBudget budget_probes(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeLoad& load);

}  // namespace bitsmith

#pragma once

#include <span>

#include "eval/head_scores.h"
#include "model/layer_sweep.h"
#include "plan/measurements.h"
#include "plan/probe_state.h"
#include "recipe/blueprint.h"

namespace bitsmith {

struct ProbeText {
  std::span<const Sequence> scored;  // each of two tokens or more
  std::span<const Sequence> fitted;  // for Method::kCalibrated
};

struct ProbeOptions {
  std::optional<int> max_probes;  // as for assign_probes
  int64_t max_memory = 0;         // rows go to disk as it requires; 0 is no limit
  ProbeState state = {};          // to resume from after a kill
};

// The mean KL with each token's capped at the 95th percentile. On a real model a few tokens can have a hundred times
// the median's, and would decide a short probe alone.
double winsorized_kl(std::span<const TokenScore> scores);

// Measures the KL that each tensor costs when it alone is quantized. `trials` says how, in the order of the tensor
// table. Each probe is a copy of the teacher's sweep with some tensors swapped; all of them pass a layer together, so
// the source is read once. Tensors that share a probe divide its KL by how far each moves the hidden rows.
// Probes take the teacher's routes: any small change swaps a few experts, which would put the same floor under all.
// Probes of Method::kCalibrated are quantized by the plain search, and scaled by what CalibrationProbe finds.
Measurements measure_sensitivity(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeText& text,
                                 const ProbeOptions& options, Backend& backend);

}  // namespace bitsmith

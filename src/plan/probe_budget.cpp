#include "plan/probe_budget.h"

#include <algorithm>
#include <map>

#include "calibrate/budget.h"
#include "calibrate/piece_sizes.h"
#include "eval/head_scores.h"
#include "model/memory_model.h"
#include "plan/likely_vocabulary.h"
#include "plan/probe_text.h"

namespace bitsmith {

namespace {

// Calibration factors a Hessian for one group size, and its probe for three.
int64_t other_factors(const ModelFiles& source) {
  int64_t inputs = source.config().hidden;
  for (const TensorInfo& tensor : source.tensors()) {
    if (tensor.is_matrix() && tensor.layer != kOutsideLayers && tensor.writes)
      inputs = std::max<int64_t>(inputs, tensor.cols);
  }
  return 2 * kFloatBytes * inputs * inputs;
}

}  // namespace

int64_t fitted_tokens(const ModelConfig& config, int64_t calibration_tokens) {
  return teacher_tokens(config, calibration_tokens) / 4;
}

ProbeBudget budget_probes(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeLoad& load) {
  std::map<std::string_view, const TensorChoice*> by_name;
  for (const TensorChoice& trial : trials) by_name[trial.tensor.name] = &trial;
  const auto trial_of = [&](const TensorInfo& tensor) {
    return by_name.contains(tensor.name) ? by_name[tensor.name] : nullptr;
  };
  const MemoryModel model(source,
                          [&](const TensorInfo& tensor) { return trial_of(tensor) ? trial_of(tensor)->bytes() : 0; });
  const int64_t row = kFloatBytes * source.config().row_floats();
  const int64_t sweeps = load.probes + 4;  // and the teacher after a branch, before it, in floats, and with a swap

  // An expert's number and weight, for each choice of the teacher's.
  const int64_t routes = 8 * load.scored_tokens * source.config().top_k;
  // Copying a sweep that is on disk, and comparing two, takes a piece of each.
  const int64_t probing = model.sweep_scratch(kProbeWindow, load.threads) + 2 * kBatchRows * row + routes;
  const int64_t scoring = head_scoring_bytes(load.probes + 3, load.scored_tokens, source.config().hidden) +
                          likely_head_scratch_bytes(source.config().vocab, load.scored_tokens) +
                          kFloatBytes * likely_vocabulary_size(source.config().vocab) * source.config().hidden;
  int64_t used = model.program + probing + std::max(model.layer, model.outer + scoring);
  ProbeBudget budget;
  int64_t fitting_rows = 0;
  if (trials.front().method == Method::kCalibrated) {
    const auto target_of = [&](const TensorInfo& tensor) {
      return TensorTarget{trial_of(tensor) ? trial_of(tensor)->spec : std::nullopt};
    };
    budget.fitting.chunk_rows = kChunkRows;
    const CalibrationBudget fitting =
        budget_calibration(source, {.target_of = target_of}, load.fitted_tokens, load.threads);
    used = std::max(used, fitting.least_bytes + other_factors(source) + probing);
    // Both of its sweeps follow every token, there is a third while one is copied, and the kept inputs may take as
    // much.
    budget.fitting.max_memory = std::max<int64_t>((load.max_memory - used) / 4 / 4, 0);
    const auto held = [&](int64_t bytes) { return bytes <= budget.fitting.max_memory ? bytes : 0; };
    fitting_rows =
        3 * held(load.fitted_tokens * row) + std::min(fitting.kept_inputs.max_memory, budget.fitting.max_memory);
  }
  budget.footprint.least_memory = std::max(used, model.opening);
  used += fitting_rows;

  // Half of what is left may hold the probes' rows, and the other half longer chunks.
  constexpr int64_t kMostForRows = int64_t{1} << 30;
  const int64_t half = std::max<int64_t>(load.max_memory - used, 0) / 2;
  budget.probe.max_memory = std::min(half, kMostForRows) / sweeps;
  if (load.scored_tokens * row <= budget.probe.max_memory) used += sweeps * load.scored_tokens * row;
  // Chunks of whole sequences give the same rows at any size.
  const int64_t long_chunks = model.sweep_scratch(std::min(budget.probe.chunk_rows, load.scored_tokens), 0);
  if (long_chunks <= half) {
    used += long_chunks;
  } else {
    budget.probe.chunk_rows = kProbeWindow;
  }
  budget.footprint.memory = std::max(used, model.opening);
  // Each sweep may be on disk, beside its state after this layer and the last.
  const int64_t fitted = trials.front().method == Method::kCalibrated ? load.fitted_tokens : 0;
  budget.footprint.disk = row * (3 * sweeps * load.scored_tokens + 5 * fitted);

  return budget;
}

}  // namespace bitsmith

#include "plan/probe_budget.h"

#include <algorithm>
#include <map>

#include "calibrate/budget.h"
#include "calibrate/piece_sizes.h"
#include "eval/head_scores.h"
#include "model/memory_model.h"

namespace bitsmith {

namespace {

// In the multiply-adds that take as long: the plain search for a weight, and a logit's part of a softmax.
constexpr double kPlainSearchCost = 600, kSoftmaxCost = 60;

// Calibration factors a Hessian for one group size, and its probe for three.
int64_t other_factors(const ModelFiles& source) {
  int64_t inputs = 0;
  for (const TensorInfo& tensor : source.tensors()) {
    if (tensor.is_matrix() && tensor.layer != kOutsideLayers) inputs = std::max<int64_t>(inputs, tensor.cols);
  }
  return 2 * kFloatBytes * inputs * inputs;
}

double measuring_work(const ModelFiles& source, const ProbeLoad& load, int64_t fitted) {
  const ModelConfig& config = source.config();
  const auto pass = static_cast<double>(config.body_multiply_adds());
  double weights = 0;
  for (const TensorInfo& tensor : source.tensors()) {
    if (tensor.is_matrix()) weights += static_cast<double>(tensor.parameters());
  }
  // A probe passes a little over half of the layers. The teacher and the tensors alone make about five passes more.
  const double passes = 0.6 * load.probes + 5,
               head = static_cast<double>(config.vocab) * (config.hidden + kSoftmaxCost);
  // Hessians and their factors and the sampled rows add about half to the pass that shows calibration's gain.
  return weights * (kPlainSearchCost + passes * kWeightReadCost) +
         static_cast<double>(load.scored_tokens) * (passes * pass + (load.probes + 1) * head) +
         1.5 * static_cast<double>(fitted) * pass;
}

}  // namespace

int64_t fitted_tokens(const ModelConfig& config, int64_t calibration_tokens) {
  return teacher_tokens(config, calibration_tokens) / 2;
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
  const int64_t probing = model.scratch(kProbeWindow, load.threads) + 2 * kBatchRows * row + routes;
  const int64_t scoring = head_scoring_bytes(load.probes + 3, load.scored_tokens, source.config().hidden);
  int64_t used = model.program + probing + std::max(model.layer, model.outer + scoring);
  ProbeBudget budget;
  if (trials.front().method == Method::kCalibrated) {
    const auto target_of = [&](const TensorInfo& tensor) {
      return TensorTarget{trial_of(tensor) ? trial_of(tensor)->spec : std::nullopt};
    };
    budget.fitting.chunk_rows = kChunkRows;
    const CalibrationBudget fitting =
        budget_calibration(source, {.target_of = target_of}, load.fitted_tokens, load.threads);
    used = std::max(used, fitting.least_bytes + other_factors(source) + probing);
    const int64_t spare = load.max_memory > 0 ? load.max_memory - used : int64_t{2} << 30;
    // Both of its sweeps follow every token, and there is a third while one is copied.
    budget.fitting.max_memory = std::max<int64_t>(spare / 4 / 3, 0);
    if (load.fitted_tokens * row <= budget.fitting.max_memory) used += 3 * load.fitted_tokens * row;
  }
  require_memory(std::max(used, model.opening), load.max_memory, "planning");

  // Half of what is left may hold the probes' rows, and the other half longer chunks.
  constexpr int64_t kMostForRows = int64_t{1} << 30;
  const int64_t half = load.max_memory > 0 ? (load.max_memory - used) / 2 : kMostForRows;
  budget.probe.max_memory = std::min(half, kMostForRows) / sweeps;
  if (load.scored_tokens * row <= budget.probe.max_memory) used += sweeps * load.scored_tokens * row;
  // Chunks of whole sequences give the same rows at any size.
  const int64_t long_chunks = model.scratch(std::min(budget.probe.chunk_rows, load.scored_tokens), 0);
  if (long_chunks <= half) {
    used += long_chunks;
  } else {
    budget.probe.chunk_rows = kProbeWindow;
  }
  budget.memory_bytes = std::max(used, model.opening);
  // Each sweep may be on disk, beside its state after this layer and the last.
  const int64_t fitted = trials.front().method == Method::kCalibrated ? load.fitted_tokens : 0;
  budget.disk_bytes = row * (3 * sweeps * load.scored_tokens + 5 * fitted);
  budget.multiply_adds = measuring_work(source, load, fitted);
  return budget;
}

}  // namespace bitsmith

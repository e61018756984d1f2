#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/measurements.h"
#include "recipe/blueprint.h"

// Planning: choosing each tensor's width and group size, so that KL is least within a size.
//
// 1. Tensors of one role, such as o_proj, in one band of layers share a probe (probe_groups.h).
// 2. A probe is the model with only those tensors quantized, at 4 bits. Its KL from the source is measured on short
//    windows of text, and is shared out by how far each tensor moves the hidden rows (sensitivity.h).
// 3. A sample of each tensor's rows is quantized at every width and group size, with GPTQ if the build will calibrate.
//    KL is taken to follow the squared error (trial_quantizer.h, calibration_gains.h).
// 4. The figures are smoothed within each role, and raised where an error can change a token's experts (expected_kl.h).
// 5. A multiple-choice knapsack picks one form for each tensor (knapsack.h). The result is an ordinary recipe.
namespace bitsmith {

// Sizes count tensor data, as `report` does.
struct PlanTarget {
  std::optional<int64_t> bytes;  // exactly one of these two
  std::optional<double> bits_per_weight;
  std::optional<int64_t> max_decode_bytes;
  // What else the output will hold, such as a vision tower. It counts toward `bytes`, and not toward `bits_per_weight`.
  int64_t other_bytes = 0, other_parameters = 0;
};

struct PlanSettings {
  PlanTarget target;
  Method method = Method::kSearch;  // that will quantize the model; the measurements use it too
  std::optional<DType> type;        // as for make_blueprint
  std::vector<Rule> overrides;      // modules that these match are not planned
};

struct PlannedTensor {
  TensorChoice choice;
  double probe_kl = 0, predicted_kl = 0;
};

struct Plan {
  Recipe recipe;
  std::vector<PlannedTensor> tensors;  // those that were measured
  int64_t budget = 0, bytes = 0, decode_bytes = 0, parameters = 0;
  int probe_bits = 0, probes = 0;
  int64_t scored_tokens = 0;
  bool measurements_cached = false;

  double predicted_kl() const;
};

// Reads headers only. An impossible target is an error that gives the possible range. Returns the budget in bytes.
int64_t check_plan(const ModelFiles& source, const PlanSettings& settings);

// The largest form that a plan could give each tensor.
Blueprint widest_blueprint(const ModelFiles& source, const PlanSettings& settings);

// The tensors to measure, each in the form that its probe gives it. Reads headers only.
std::vector<TensorChoice> probe_trials(const ModelFiles& source, const PlanSettings& settings);
// Narrows those whose weights lie on a grid of that form, since their probes would show no cost.
void move_off_their_grids(std::span<TensorChoice> trials, const ModelFiles& source, Backend& backend);

// The recipe never exceeds the target.
Plan solve_plan(const ModelFiles& source, const PlanSettings& settings, const Measurements& measurements);

}  // namespace bitsmith

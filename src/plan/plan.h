#pragma once

#include <optional>
#include <span>
#include <vector>

#include "corpus/calibration_text.h"
#include "plan/measurements.h"
#include "recipe/blueprint.h"

// Chooses each tensor's width and group size by the KL that it was measured to cost.
namespace bitsmith {

inline constexpr int64_t kMaxPlanTokens = 1'048'576;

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
  CalibrationRequest calibration;   // the text; its number of tokens matters only to Method::kCalibrated
  int64_t tokens = 2048;            // that each probe runs on
  std::optional<int> max_probes;    // by default, five for each role
  fs::path cache_folder;            // for the measurements: default_cache_folder(), or empty to keep none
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

// Reads headers only, and throws what make_plan would throw for these settings: an impossible target is an error
// that gives the possible range. Returns the budget in bytes.
int64_t check_plan(const ModelFiles& source, const PlanSettings& settings);

// What make_plan would hold at its peak, its text included. Reads headers only. It is an error if
// settings.calibration.max_memory is too little.
int64_t estimate_plan_memory(const ModelFiles& source, const PlanSettings& settings, int threads);
// What measuring would take, without the text. Reads headers only.
struct MeasuringCost {
  int probes = 0;
  int64_t tokens = 0, disk_bytes = 0;
  double multiply_adds = 0;  // as in CalibrationEstimate
};
MeasuringCost estimate_measuring(const ModelFiles& source, const PlanSettings& settings, int threads);
// The largest form that a plan could give each tensor.
Blueprint widest_blueprint(const ModelFiles& source, const PlanSettings& settings);

// Measures, or finds the measurements of an earlier run, and solves. The recipe never exceeds the target.
// `text`, if the caller has it already, is calibration_text() of settings.calibration.
Plan make_plan(const ModelFiles& source, const PlanSettings& settings, Backend& backend,
               std::span<const Sequence> text = {});

// The second half of make_plan.
Plan solve_plan(const ModelFiles& source, const PlanSettings& settings, const Measurements& measurements);

}  // namespace bitsmith

#pragma once

#include "corpus/calibration_text.h"
#include "plan/plan.h"
#include "workflow/quantize_job.h"
#include "workflow/source.h"

namespace bitsmith {

// A job's flags, checked against each other and parsed. No model is needed for that.
struct QuantizeSettings {
  explicit QuantizeSettings(const QuantizeJob& job);

  // Once the model is open: refuses one that the job cannot take, and makes room for its vision tower. Returns the
  // most bytes that the tensors will take.
  int64_t fit_to(const ModelFiles& source, const QuantizeJob& job);
  // Once the weights are there: sets `type` to safe_type.
  void settle_type(const ModelFiles& source, Backend& backend);

  Recipe recipe;  // with the method and the overrides applied; unused if there is a plan
  std::optional<DType> type;
  CalibrationRequest calibration;
  std::optional<PlanSettings> plan;
};

// The files that the job reads, but for what it has yet to download.
Inputs quantize_inputs(const QuantizeJob& job);

// The words of a command that makes the same files again.
std::vector<std::string> quantize_command(const QuantizeJob& job, const Source& source);

}  // namespace bitsmith

#pragma once

#include "corpus/calibration_text.h"
#include "plan/plan.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

// A job's flags, checked against each other and parsed. No model is needed for that.
struct QuantizeSettings {
  explicit QuantizeSettings(const QuantizeJob& job);

  Recipe recipe;  // with the method and the overrides applied; unused if there is a plan
  std::optional<DType> type;
  CalibrationRequest calibration;
  std::optional<PlanSettings> plan;
};

// The words of a command that makes the same files again.
std::vector<std::string> quantize_command(const QuantizeJob& job, const std::string& source_name);

}  // namespace bitsmith
